"""The one handler that XLA calls, through its plain C interface (xla/ffi/api/c_api.h).

A custom call has one attribute, an instruction, which names a Python function and its arguments.
Its first operand and its first result are a token, which keeps the calls in the program's order.
The structures below hold from version 0.1 of the interface, and stop at the last field that we use.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import lru_cache
from typing import Any, Callable

import numpy as np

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
    outputs = [np.empty(result.shape, result.dtype) for result in results]
    inputs = [Buffer.of(np.asarray(array, order="C")) for array in arrays]
    handler_of(instruction)(inputs, list(map(Buffer.of, outputs)))
    return outputs


_DTYPES = {
    1: "bool", 2: "int8", 3: "int16", 4: "int32", 5: "int64",
    6: "uint8", 7: "uint16", 8: "uint32", 9: "uint64",
    10: "float16", 11: "float32", 12: "float64", 15: "complex64", 16: "bfloat16", 18: "complex128",
}  # fmt: skip
_INVALID_ARGUMENT, _FAILED_PRECONDITION = 3, 9
_METADATA_QUERY = 1
_EXECUTE = 3  # the stage, after those that set a call up
_HEADER = (("struct_size", c_size_t), ("extension", c_void_p))


class _Version(Structure):
    _fields_ = (*_HEADER, ("major", c_int), ("minor", c_int))


_FIRST_VERSION = _Version(ctypes.sizeof(_Version), None, 0, 1)  # whose query does not name it


class _Text(Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t))


class _Error(Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("code", c_int))


class _Api(Structure):
    _fields_ = (
        *_HEADER,
        ("version", _Version),
        ("internal", c_void_p),
        ("create_error", ctypes.PYFUNCTYPE(c_void_p, POINTER(_Error))),
        ("read_error", c_void_p),
        ("destroy_error", c_void_p),
        ("register_handler", ctypes.CFUNCTYPE(c_void_p, c_void_p)),
    )


class _Buffer(Structure):
    _fields_ = (
        *_HEADER,
        ("dtype", c_int),
        ("data", c_void_p),
        ("rank", c_int64),
        ("dims", POINTER(c_int64)),
    )


class _Buffers(Structure):
    _fields_ = (*_HEADER, ("count", c_int64), ("types", c_void_p), ("items", POINTER(c_void_p)))


class _Attributes(Structure):
    _fields_ = (
        *_HEADER,
        ("count", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("items", POINTER(POINTER(_Text))),
    )


class _Frame(Structure):
    _fields_ = (
        *_HEADER,
        ("api", POINTER(_Api)),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", _Buffers),
        ("results", _Buffers),
        ("attributes", _Attributes),
    )


class _Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


def _without_token(buffers: _Buffers) -> list[Buffer]:
    return [
        Buffer(_DTYPES[each.dtype], tuple(each.dims[: each.rank]), each.data or 0)
        for each in map(_Buffer.from_address, buffers.items[1 : buffers.count])
    ]


def _handle(address: int) -> int | None:
    """Returns XLA's error, if any. ctypes would print an exception and drop it."""
    frame = _Frame.from_address(address)
    try:
        query = frame.extension and _Extension.from_address(frame.extension)
        if query and query.type == _METADATA_QUERY:
            version = frame.api[0].version if frame.api else _FIRST_VERSION
            query.metadata[0].version, query.metadata[0].traits = version, 0
            return None
        text = frame.attributes.items[0][0]
        handler = handler_of(ctypes.string_at(text.data, text.length))
        handler(_without_token(frame.operands), _without_token(frame.results))
    except BaseException as error:
        code, message = status_of(error, ERROR_PREFIX)
        return int(frame.api[0].create_error(_Error(ctypes.sizeof(_Error), None, message, code)))
    return None


def status_of(error: BaseException, prefix: str = "") -> tuple[int, bytes]:
    """Its code and message in the form that XLA and TensorFlow share."""
    code = _INVALID_ARGUMENT if isinstance(error, (ValueError, TypeError)) else _FAILED_PRECONDITION
    return code, f"{prefix}{str(error) or repr(error)}".encode(errors="replace")


HANDLER = ctypes.CFUNCTYPE(c_void_p, c_void_p)(_handle)


def register_handler(api_address: int, platform: bytes) -> bool:
    """For a framework that offers only XLA's table of functions. Returns whether XLA took it."""
    api = _Api.from_address(api_address)
    stages = 5 if (api.version.major, api.version.minor) >= (0, 4) else 4

    class Registration(Structure):
        _fields_ = (
            *_HEADER,
            ("name", _Text),
            ("platform", _Text),
            ("handlers", c_void_p * stages),
            ("traits", c_uint32),
        )

    texts = list(map(ctypes.create_string_buffer, [TARGET.encode(), platform]))
    spans = (_Text(ctypes.addressof(text), len(text.value)) for text in texts)
    registration = Registration(ctypes.sizeof(Registration), None, *spans)
    registration.handlers[_EXECUTE] = ctypes.cast(HANDLER, c_void_p)
    return not api.register_handler(ctypes.byref(registration))
