"""torch tensors as the engines need them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Callable

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.contract.framework import Extent, Location, Shape, Spec, UnscheduledFramework
from hvdbind.torch.recycling import large_empty

LARGE_BYTES = 8 << 20
STORAGE_WORDS = 10  # in which a storage has its address and its size, in every known torch

_new = tuple.__new__  # as a record's own constructor, at a third of the cost


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _find_storage_offsets() -> tuple[int, int] | None:
    """Where torch's own record of a storage has its address and its size.

    The core reads those two words to see, without the GIL, that a storage in flight has been moved
    or resized. If they cannot be found, every tensor is staged in Python instead.
    """
    probe = torch.frombuffer(bytearray(12_345), dtype=torch.uint8)
    storage = probe.untyped_storage()
    words = list((ctypes.c_size_t * STORAGE_WORDS).from_address(storage._cdata))
    wanted = storage.data_ptr(), storage.nbytes()
    if any(words.count(value) != 1 for value in wanted):
        return None
    address, size = (words.index(value) * ctypes.sizeof(ctypes.c_size_t) for value in wanted)
    return address, size


def _note_writes(tensors: Sequence[Tensor]) -> None:
    """Autograd cannot see a raw write."""
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _quickest_way_to_note_writes() -> Callable[[Any], None]:
    """From torch 2.5 on, the function behind `increment_version` does all of that by itself."""
    try:
        torch._C._increment_version([])
    except (TypeError, AttributeError):
        return _note_writes
    return torch._C._increment_version


_STORAGE_OFFSETS = _find_storage_offsets()


class Torch(UnscheduledFramework):
    name = "torch"
    reader = _STORAGE_OFFSETS and _native.TorchReader(
        [Tensor, torch.nn.Parameter], [torch.complex64, torch.complex128],
        _quickest_way_to_note_writes(), LARGE_BYTES, _STORAGE_OFFSETS,
    )  # fmt: skip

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
        if not (_STORAGE_OFFSETS and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
            return None
        view, axes = tensor.data, None
        if not view.is_contiguous():
            axes = [(n, step * view.element_size()) for n, step in zip(view.shape, view.stride())]
        record, (address, size) = view.untyped_storage()._cdata, _STORAGE_OFFSETS
        return Location(view, self.extent(view).start, axes, (record + address, record + size))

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
            _note_writes([original])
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


def host_checksum(tensor: Tensor) -> int:
    """Of the values in their logical order, whatever the device and the layout."""
    TORCH.describe(tensor, False)  # refuses a tensor whose memory cannot be read
    staged = TORCH.stage(tensor)
    return _native.fingerprint(staged.data_ptr(), staged.nbytes)
