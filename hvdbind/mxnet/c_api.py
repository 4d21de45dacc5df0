"""Taking a place in MXNet's dependency engine, through its C API."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_int, c_void_p
from typing import Callable, NamedTuple

from mxnet.base import _LIB, check_call

from hvdbind.contract.framework import Tensor

_CPU = (c_int * 2)(1, 0)
_PRIORITIZED = c_int(3)  # threads of their own, so that an op need not queue behind computation

# MXNet takes an error only as a C++ exception object, a std::runtime_error, which it copies.
_cpp = ctypes.CDLL("libstdc++.so.6")
_construct_error = _cpp["_ZNSt13runtime_errorC1EPKc"]
_destroy_error = _cpp["_ZNSt13runtime_errorD1Ev"]


class Completion(ctypes.Structure):
    """MXNet's CallbackOnComplete. Call it once, from any thread, with an error or None."""

    _fields_ = (
        ("callback", CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)),
        ("engine", c_void_p),
        ("op", c_void_p),
    )

    def __call__(self, message: str | None) -> None:
        if message is None:
            self.callback(self.engine, self.op, None)
            return
        error = (c_void_p * 8)()
        _construct_error(error, message.encode(errors="replace"))
        self.callback(self.engine, self.op, error)
        _destroy_error(error)


class _Pushed(NamedTuple):
    on_ready: Callable[[Completion], None]
    on_end: Callable[[], None]


_pushed: dict[int, _Pushed] = {}
_numbers = itertools.count(1)


def _on_ready(_: int, completion: int, number: int) -> None:
    copy = Completion.from_buffer_copy(ctypes.string_at(completion, ctypes.sizeof(Completion)))
    try:
        _pushed[number].on_ready(copy)
    except BaseException as error:  # ctypes would drop it, and the op would never end
        copy(str(error) or repr(error))


def _on_end(number: int) -> None:
    _pushed.pop(number).on_end()


_ON_READY = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(_on_ready)
_ON_END = CFUNCTYPE(None, c_void_p)(_on_end)


def push(
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    priority: int,
    on_ready: Callable[[Completion], None],
    on_end: Callable[[], None],
) -> None:
    """`on_ready` runs once the arrays are ours, unless one has failed. `on_end` always runs.

    If `on_ready` raises, the op fails. No two of `writes` may share storage.
    """
    number = next(_numbers)
    _pushed[number] = _Pushed(on_ready, on_end)
    handles = [(c_void_p * len(a))(*(array.handle for array in a)) for a in (reads, writes)]
    check_call(
        _LIB.MXEnginePushAsyncND(
            _ON_READY, c_void_p(number), _ON_END, _CPU, handles[0], len(reads), handles[1],
            len(writes), byref(_PRIORITIZED), priority, b"hvdbind", c_bool(False),
        )
    )  # fmt: skip


def after_each_waitall(callback: Callable[[], None]) -> None:
    """ctypes passes a function's result through its `errcheck`, which MXNet leaves unset."""

    def note(status: int, *_: object) -> int:
        callback()
        return status

    _LIB.MXNDArrayWaitAll.errcheck = note


def storage_of(array: Tensor) -> int | None:
    """Equal for an array and its views, which MXNet's engine tracks as one.

    The C API does not say. An NDArray begins with the pointer to its storage.
    """
    return c_void_p.from_address(array.handle.value).value


def address_of(array: Tensor) -> int:
    """Only for an array that is ours. MXNDArrayGetData could wait, on the very op that calls it."""
    tensor = POINTER(c_void_p)()
    check_call(_LIB.MXNDArrayToDLPack(array.handle, byref(tensor)))
    address = tensor[0] or 0
    check_call(_LIB.MXNDArrayCallDLPackDeleter(tensor))
    return address
