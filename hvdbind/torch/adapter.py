"""torch tensors as the engines need them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.contract.framework import Extent, Location, Shape, Spec, UnscheduledFramework
from hvdbind.contract.ops import ITEM_BYTES
from hvdbind.torch.reader import LARGE_BYTES, READER, STORAGE_OFFSETS, note_writes
from hvdbind.torch.recycling import large_empty

_new = tuple.__new__  # as a record's own constructor, at a third of the cost


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Torch(UnscheduledFramework):
    name = "torch"
    reader = READER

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
        if in_place and not tensor.is_contiguous() and is_expanded(tensor):
            raise ValueError("Cannot write into an expanded tensor in place. clone() it first.")
        device = "cpu" if tensor.is_cpu else tensor.device.type
        return _new(Spec, (_dtype_name(tensor.dtype), tuple(tensor.shape), device))

    def stage(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor.data  # which keeps the storage, even if `tensor.data` is replaced
        return self.allocate(tensor, tensor.shape).copy_(tensor.detach())

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        return _host_empty(shape, like.dtype)

    def empty(self, spec: Spec) -> Tensor:
        dtype = getattr(torch, spec.dtype)
        if spec.device == "cpu":
            return _host_empty(spec.shape, dtype)
        return torch.empty(spec.shape, dtype=dtype, device=spec.device)

    def address(self, staged: Tensor) -> int:
        return staged.data_ptr()

    def extent(self, tensor: Tensor) -> Extent:
        start, nbytes = tensor.data_ptr(), tensor.nbytes
        if nbytes and not tensor.is_contiguous():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            nbytes = (last + 1) * tensor.element_size()
        storage = tensor.untyped_storage()
        if nbytes and start + nbytes > storage.data_ptr() + storage.nbytes():
            raise ValueError("This tensor's storage has been made too small for it.")
        return _new(Extent, (start, start + nbytes))

    def locate(self, tensor: Tensor) -> Location | None:
        if not (STORAGE_OFFSETS and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
            return None
        view, axes = tensor.data, None
        if not view.is_contiguous():
            axes = [(n, step * view.element_size()) for n, step in zip(view.shape, view.stride())]
        record, (address, size) = view.untyped_storage()._cdata, STORAGE_OFFSETS
        return Location(view, self.extent(view).start, axes, (record + address, record + size))

    def bucket(self, tensors: Sequence[Any]) -> _native.Bucket | None:
        """None unless the core can take all of them as they are."""
        return self.reader.bucket(tensors) if self.reader else None

    def can_use_cuda(self) -> bool:
        return torch.backends.cuda.is_built() or self.is_using_cuda()

    def is_using_cuda(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def deliver(self, staged: Tensor, original: Tensor, in_place: bool) -> Tensor:
        if not in_place:
            return (
                staged if original.is_contiguous() and original.is_cpu else _like(staged, original)
            )
        if staged.data_ptr() != original.data_ptr():
            if staged.shape != original.shape:
                raise ValueError(f"its shape has become {list(original.shape)}")
            # The mode is per thread, and this may not be the thread that made the tensor.
            with torch.inference_mode(original.is_inference()):
                original.detach().copy_(staged, non_blocking=original.is_cuda)
        else:
            note_writes([original])
        return original

    def from_numpy(self, array: Any) -> Tensor:
        return torch.from_numpy(array)

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor.numpy()


def _host_empty(shape: Shape, dtype: torch.dtype) -> Tensor:
    if (nbytes := prod(shape) * dtype.itemsize) >= LARGE_BYTES:
        return large_empty(shape, dtype, nbytes)
    return torch.empty(shape, dtype=dtype, device="cpu")


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _like(result: Tensor, original: Tensor) -> Tensor:
    """The result on the original's device, with its dimensions in the same order in memory."""
    if original.is_contiguous() or is_expanded(original):
        return result.to(original.device, non_blocking=original.is_cuda)
    order = sorted(range(original.dim()), key=original.stride, reverse=True)
    target = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=original.device)
    return target.copy_(result, non_blocking=original.is_cuda)


TORCH = Torch()


def inspect_on_host(tensor: Tensor) -> _native.Inspection:
    """Of the values in their logical order, whatever the device and the layout."""
    values = tensor._values() if tensor.is_sparse else tensor
    dtype = TORCH.describe(values, False).dtype  # refuses a tensor whose memory cannot be read
    staged = TORCH.stage(values)
    member = dtype if dtype in ITEM_BYTES else "uint8", staged.data_ptr(), staged.nbytes
    return _native.Bucket([member]).inspect()
