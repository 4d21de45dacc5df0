"""The one handler that XLA calls, as Python sees it. The core has its C interface.

A custom call has one attribute, an instruction, which names a Python function and its arguments.
Its first operand and its first result are a token, which keeps the calls in the program's order.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, Callable, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from hvdbind import _native
from hvdbind.common import job
from hvdbind.common.host_arrays import aligned_empty
from hvdbind.contract.framework import Framework, Shape, Spec
from hvdbind.contract.ops import ITEM_BYTES

# XLA's memory as the engine needs it.

HUGE_PAGES_FROM_BYTES = 32 << 20  # from where the C library maps new memory for each allocation


class Buffer(NamedTuple):
    """Contiguous host memory. XLA's own is valid only until the handler returns."""

    dtype: str
    shape: Shape
    address: int
    owner: object = None  # keeps memory that is not XLA's

    @classmethod
    def of(cls, array: NDArray[Any]) -> Buffer:
        return cls(array.dtype.name, array.shape, array.ctypes.data, array)

    def view(self) -> NDArray[Any]:
        if not (nbytes := prod(self.shape) * np.dtype(self.dtype).itemsize):
            return np.empty(self.shape, self.dtype)
        return np.frombuffer(_native.view(self.address, nbytes), self.dtype).reshape(self.shape)


class Operand(NamedTuple):
    """A collective's input, and the memory that XLA has set aside for its result."""

    source: Buffer
    result: Buffer


class Operands(Framework):
    name = "xla"

    def describe(self, tensor: Operand, in_place: bool) -> Spec:
        return Spec(tensor.source.dtype, tensor.source.shape, "cpu")

    def allocate(self, like: Operand, shape: Shape) -> Operand:
        """XLA's buffer, or memory of our own in two cases.

        A result of the wrong shape must still arrive, or this rank would drop out of the job. And a
        network library may write after an op has failed, by when XLA has freed its buffer.
        """
        result, nbytes = like.result, prod(shape) * ITEM_BYTES[like.result.dtype]
        if shape != result.shape or not job.current().engine.in_shared_memory:
            memory = np.empty(nbytes, np.uint8)
            result = Buffer(result.dtype, shape, memory.ctypes.data, memory)
        elif nbytes >= HUGE_PAGES_FROM_BYTES:
            _native.prefer_huge_pages(result.address, nbytes)
        return Operand(result, result)

    def address(self, staged: Operand) -> int:
        return staged.source.address

    def deliver(self, staged: Operand, original: Operand, in_place: bool) -> Buffer:
        return staged.result

    def from_numpy(self, array: NDArray[Any]) -> Operand:
        return Operand(Buffer.of(array), Buffer.of(np.empty_like(array)))

    def to_numpy(self, tensor: Buffer) -> NDArray[Any]:
        return tensor.view().copy()


OPERANDS = Operands()


# The instructions, and the handler that runs them.

TARGET = "hvdbind"
ERROR_PREFIX = "HvdbindCall: "  # XLA passes on only an error's code and text


class Shortcut(NamedTuple):
    """How the core can repeat a call's messages without Python. It knows the fields' places."""

    dispatcher: _native.Dispatcher
    sending: bytes | None  # the form of that op, if there is one
    receiving: bytes | None
    name: str | None
    nbytes: int  # of the operand, and of the result
    header: bytes  # that a message is expected to have
    check_header: Callable[[str], None]  # for any other


# It takes the operands, and fills the results.
Handler = Callable[[list[Buffer], list[Buffer]], Optional[Shortcut]]

_builders: dict[str, Callable[..., Handler]] = {}


def register(name: str) -> Callable[[Callable[..., Handler]], Callable[..., str]]:
    """Takes a function that makes a handler from JSON's values, and gives one for instructions.

    Saved graphs and caches hold instructions, so neither names nor arguments may change.
    """

    def add(build: Callable[..., Handler]) -> Callable[..., str]:
        _builders[name] = build
        return lambda *arguments: json.dumps([name, *arguments])

    return add


@lru_cache(maxsize=4096)
def handler_of(instruction: str | bytes) -> Handler:
    name, *arguments = json.loads(instruction)
    return _builders[name](*arguments)


def run_on_arrays(instruction: str, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Runs a handler without XLA. Each of the `results` gives an output's shape and dtype."""
    outputs = [aligned_empty(result.shape, np.dtype(result.dtype)) for result in results]
    inputs = [Buffer.of(np.asarray(array, order="C")) for array in arrays]
    handler_of(instruction)(inputs, list(map(Buffer.of, outputs)))
    return outputs


_DTYPES = {
    1: "bool", 2: "int8", 3: "int16", 4: "int32", 5: "int64",
    6: "uint8", 7: "uint16", 8: "uint32", 9: "uint64",
    10: "float16", 11: "float32", 12: "float64", 15: "complex64", 16: "bfloat16", 18: "complex128",
}  # fmt: skip
_INVALID_ARGUMENT, _FAILED_PRECONDITION = 3, 9


def _handle(instruction: bytes, operands: list[Buffer], results: list[Buffer]) -> Shortcut | None:
    return handler_of(instruction)(operands, results)


def status_of(error: BaseException, prefix: str = "") -> tuple[int, bytes]:
    """Its code and message in the form that XLA and TensorFlow share."""
    code = _INVALID_ARGUMENT if isinstance(error, (ValueError, TypeError)) else _FAILED_PRECONDITION
    return code, f"{prefix}{str(error) or repr(error)}".encode(errors="replace")


HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
    _native.xla_handler(_handle, partial(status_of, prefix=ERROR_PREFIX), Buffer, _DTYPES)
)


def register_handler(api_address: int, platform: bytes) -> bool:
    """For a framework that offers only XLA's table of functions. Returns whether XLA took it."""
    return _native.register_xla_handler(api_address, TARGET.encode(), platform)
