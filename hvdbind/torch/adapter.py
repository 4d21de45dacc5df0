"""torch tensors as the engines need them."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from hvdbind import _native
from hvdbind.common.host_arrays import horovod_adapters
from hvdbind.contract.framework import Extent, Location, Shape, Spec, UnscheduledFramework
from hvdbind.contract.ops import ITEM_BYTES

# Tells the core where torch keeps the facts about a tensor, so that it can read them itself.
#
# Nothing is assumed about a version of torch. Each place is found by looking at probes. If one is
# not found there is no reader, and the adapter's methods do the same work more slowly.

LARGE_BYTES = 8 << 20  # from which a result reuses the memory of an earlier one
WORD = ctypes.sizeof(ctypes.c_size_t)

# How many words of each are searched. No known torch has a shorter one.
OBJECT_WORDS, STORAGE_WORDS, TENSOR_WORDS = 4, 10, 22


class StorageOffsets(NamedTuple):
    """The core reads these without the GIL, to see that a storage in flight has moved or shrunk."""

    address: int
    size: int


class TensorOffsets(NamedTuple):
    record: int  # of the pointer to torch's record, in the Python object
    facts: int  # in that record


class _Facts(ctypes.Structure):
    """As in csrc/python/torch_reader.h."""

    _fields_ = (
        ("dimensions", ctypes.c_size_t),
        ("sizes", ctypes.c_int64 * 5),
        ("strides", ctypes.c_int64 * 5),
        ("storage_offset", ctypes.c_int64),
        ("elements", ctypes.c_int64),
        ("dtype", ctypes.c_uint16),
        ("dispatch_keys", ctypes.c_uint64),
    )


def _offset_of(value: int, address: int, words: int) -> int:
    """Raises ValueError unless just one of the words has the value."""
    found = (ctypes.c_size_t * words).from_address(address)
    (index,) = (index for index, word in enumerate(found) if word == value)
    return index * WORD


def _probe() -> Tensor:
    """Unlike a factory's tensor, it does not depend on the default device."""
    return torch.frombuffer(bytearray(8 * 12_345), dtype=torch.complex64)


def _find_storage_offsets() -> StorageOffsets | None:
    storage = _probe().untyped_storage()
    try:
        return StorageOffsets(
            address=_offset_of(storage.data_ptr(), storage._cdata, STORAGE_WORDS),
            size=_offset_of(storage.nbytes(), storage._cdata, STORAGE_WORDS),
        )
    except ValueError:
        return None


def _find_tensor_offsets() -> TensorOffsets | None:
    sizes, strides = [11, 13, 17, 19, 23], [29, 31, 37, 41, 43]
    plain = _probe().as_strided(sizes, strides)
    try:
        record = _offset_of(plain._cdata, id(plain), OBJECT_WORDS)
        start = _offset_of(plain.numel(), plain._cdata, TENSOR_WORDS) - _Facts.elements.offset
    except ValueError:
        return None
    others = [plain._neg_view(), plain.conj(), torch.empty(0, dtype=plain.dtype, device="meta")]
    retyped = plain.view(torch.float64)
    facts, *unlike = (_Facts.from_address(each._cdata + start) for each in [plain, *others])
    is_understood = (
        (facts.dimensions, list(facts.sizes), list(facts.strides)) == (5, sizes, strides)
        and all(each.dtype == facts.dtype for each in unlike)
        and all(each.dispatch_keys != facts.dispatch_keys for each in unlike)
        and _Facts.from_address(retyped._cdata + start).dtype != facts.dtype
    )
    return TensorOffsets(record, start) if is_understood else None


def _ordinary_dtype(tensor: Tensor) -> str | None:
    """None unless its memory is on the host and holds its values, as its dispatch keys decide."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_ordinary = is_dense and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return dtype if is_ordinary and dtype in ITEM_BYTES else None


def _note_each_write(tensors: Sequence[Tensor]) -> None:
    """Autograd cannot see a raw write."""
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _quickest_way_to_note_writes() -> Callable[[Any], None]:
    """From torch 2.5 on, the function behind `increment_version` does all of that by itself."""
    try:
        torch._C._increment_version([])
    except (AttributeError, RuntimeError, TypeError):
        return _note_each_write
    return torch._C._increment_version


def _make_reader() -> _native.TorchReader | None:
    if not (STORAGE_OFFSETS and (tensor_offsets := _find_tensor_offsets())):
        return None
    return _native.TorchReader(
        [Tensor, torch.nn.Parameter], _ordinary_dtype, torch.empty_like,
        note_writes, LARGE_BYTES, STORAGE_OFFSETS, tensor_offsets,
    )  # fmt: skip


note_writes = _quickest_way_to_note_writes()
STORAGE_OFFSETS = _find_storage_offsets()
READER = _make_reader()


# Large results reuse the memory of earlier ones that the program has dropped.
#
# New memory of that size comes from the kernel, and clearing it costs as much as the collective.

KEPT_BYTES = 128 << 20

_kept: list[UntypedStorage] = []  # the newest last
_lock = threading.RLock()


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> Tensor:
    with _lock:
        for index in range(len(_kept)):
            if _is_free(index) and _kept[index].nbytes() == nbytes:
                return _empty((0,), dtype).set_(_kept[index]).resize_(shape)
        tensor = _empty(shape, dtype)
        _native.prefer_huge_pages(tensor.data_ptr(), nbytes)
        if nbytes <= KEPT_BYTES:
            _kept.append(tensor.untyped_storage())
        while sum(storage.nbytes() for storage in _kept) > KEPT_BYTES:
            del _kept[0]
        return tensor


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _is_free(index: int) -> bool:
    """No tensor uses it, the program does not hold the storage, and no other process maps it."""
    is_unused = torch._C._storage_Use_Count(_kept[index]._cdata) == 1
    is_only_ours = sys.getrefcount(_kept[index]) == 2  # the list's and the argument's
    storage = _kept[index]
    is_resizable = not hasattr(storage, "resizable") or storage.resizable()  # numpy() ends that
    return is_unused and is_only_ours and is_resizable and not storage.is_shared()


# The adapter.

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

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(tensor.shape)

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
horovod_adapters.append(TORCH)


def inspect_on_host(tensor: Tensor) -> _native.Inspection:
    """Of the values in their logical order, whatever the device and the layout."""
    values = tensor._values() if tensor.is_sparse else tensor
    dtype = TORCH.describe(values, False).dtype  # refuses a tensor whose memory cannot be read
    staged = TORCH.stage(values)
    member = dtype if dtype in ITEM_BYTES else "uint8", staged.data_ptr(), staged.nbytes
    return _native.Bucket([member]).inspect()
