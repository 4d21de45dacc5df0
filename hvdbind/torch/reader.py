"""Tells the core where torch keeps the facts about a tensor, so that it can read them itself.

Nothing is assumed about a version of torch. Each place is found by looking at probes. If one is
not found there is no reader, and the adapter's methods do the same work more slowly.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.contract.ops import ITEM_BYTES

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


def note_writes(tensors: Sequence[Tensor]) -> None:
    """Autograd cannot see a raw write."""
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _quickest_way_to_note_writes() -> Callable[[Any], None]:
    """From torch 2.5 on, the function behind `increment_version` does all of that by itself."""
    try:
        torch._C._increment_version([])
    except (AttributeError, RuntimeError, TypeError):
        return note_writes
    return torch._C._increment_version


def _make_reader() -> _native.TorchReader | None:
    if not (STORAGE_OFFSETS and (tensor_offsets := _find_tensor_offsets())):
        return None
    return _native.TorchReader(
        [Tensor, torch.nn.Parameter], _ordinary_dtype, torch.empty_like,
        _quickest_way_to_note_writes(), LARGE_BYTES, STORAGE_OFFSETS, tensor_offsets,
    )  # fmt: skip


STORAGE_OFFSETS = _find_storage_offsets()
READER = _make_reader()
