"""torch tensors as the engines need them."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.contract.framework import Shape, Spec

HUGE_BYTES = 8 << 20  # in new memory, a page fault for every 4 KiB costs more than the collective


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Torch:
    name = "torch"

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"Expected a torch.Tensor, not {type(tensor).__name__}. "
                "Convert it with torch.as_tensor, or use the collectives for objects."
            )
        if tensor.layout is not torch.strided:
            raise ValueError(
                f"This collective takes dense tensors, not {tensor.layout}. "
                "Use sparse_allreduce_async, or to_dense()."
            )
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError("This tensor has no memory of its own, like a meta or sharded one.")
        if in_place and not tensor.is_contiguous() and _is_expanded(tensor):
            raise ValueError("Cannot write into an expanded tensor in place. clone() it first.")
        device = "cpu" if tensor.is_cpu else tensor.device.type
        return _dtype_name(tensor.dtype), tuple(tensor.shape), device

    def stage(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        return self.allocate(tensor, tensor.shape).copy_(tensor.detach())

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        tensor = torch.empty(shape, dtype=like.dtype, device="cpu")
        if tensor.nbytes >= HUGE_BYTES:
            _native.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def address(self, staged: Tensor) -> int:
        return staged.data_ptr()

    def deliver(self, staged: Tensor, original: Tensor, in_place: bool) -> Tensor:
        if not in_place:
            return (
                staged if original.is_contiguous() and original.is_cpu else _like(staged, original)
            )
        if staged is not original and staged.data_ptr() != original.data_ptr():
            # The mode is per thread, and this may not be the thread that made the tensor.
            with torch.inference_mode(original.is_inference()):
                original.detach().copy_(staged)
        elif not original.is_inference():
            torch.autograd.graph.increment_version(original)  # autograd cannot see a raw write
        return original

    def from_numpy(self, array: Any) -> Tensor:
        return torch.from_numpy(array)

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor.numpy()


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _like(result: Tensor, original: Tensor) -> Tensor:
    """The result on the original's device, with its dimensions in the same order in memory."""
    if original.is_contiguous() or _is_expanded(original):
        return result.to(original.device)
    order = sorted(range(original.dim()), key=original.stride, reverse=True)
    target = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=original.device)
    return target.copy_(result)


TORCH = Torch()
