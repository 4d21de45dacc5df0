"""The one handler that XLA calls, as Python sees it. The core has its C interface.

A custom call has one attribute, an instruction, which names a Python function and its arguments.
Its first operand and its first result are a token, which keeps the calls in the program's order.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Callable

import numpy as np

from hvdbind import _native
from hvdbind.common.host_arrays import aligned_empty
from hvdbind.xla.buffers import Buffer

TARGET = "hvdbind"
ERROR_PREFIX = "HvdbindCall: "  # XLA passes on only an error's code and text

Handler = Callable[[list[Buffer], list[Buffer]], None]  # takes the operands, and fills the results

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


def _handle(instruction: bytes, operands: list[Buffer], results: list[Buffer]) -> None:
    handler_of(instruction)(operands, results)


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
