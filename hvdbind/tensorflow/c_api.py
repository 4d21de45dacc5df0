"""The part of TensorFlow's stable C API that defines an op, reached without headers or linking."""

from __future__ import annotations

import ctypes
import os
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from math import prod
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.common.extension import parse_version
from hvdbind.contract.framework import Shape

_library = ctypes.CDLL("libtensorflow_framework.so.2", os.RTLD_NOLOAD)
_DONE_IS_DURABLE = parse_version(tf.__version__) >= (2, 22)
_Compute = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_registered: list[object] = []  # TensorFlow calls these for as long as the process lives


def _bind(name: str, result: Any, *arguments: Any, quick: bool = True) -> Any:
    """A quick function keeps the GIL, which would be slow to get back from other threads."""
    prototype = ctypes.PYFUNCTYPE if quick else CFUNCTYPE
    return prototype(result, *arguments)((f"TF_{name}", _library))


_new_status = _bind("NewStatus", c_void_p)
_delete_status = _bind("DeleteStatus", None, c_void_p)
_set_status = _bind("SetStatus", None, c_void_p, c_int, c_char_p)
_code = _bind("GetCode", c_int, c_void_p)
_message = _bind("Message", c_char_p, c_void_p)
_count_outputs = _bind("NumOutputs", c_int, c_void_p)
_iteration = _bind("GetIterId", c_int64, c_void_p)
_get_input = _bind("GetInput", None, c_void_p, c_int, c_void_p, c_void_p)
_allocate_output = _bind(
    "AllocateOutput", c_void_p, c_void_p, c_int, c_int, c_void_p, c_int, c_size_t, c_void_p
)
_type_of = _bind("TensorType", c_int, c_void_p)
_rank_of = _bind("NumDims", c_int, c_void_p)
_dimension = _bind("Dim", c_int64, c_void_p, c_int)
_data_of = _bind("TensorData", c_void_p, c_void_p)
_delete_tensor = _bind("DeleteTensor", None, c_void_p)
_fail = _bind("OpKernelContext_Failure", None, c_void_p, c_void_p)
_run_done = _bind("RunAsyncOpKernelDoneCallback", None, c_void_p, quick=False)


class _MovedCallback(ctypes.Structure):
    """A libstdc++ `std::function<void()>`.

    Some releases before 2.22 pass the done callback as a pointer into their stack, which is gone by
    the time an op finishes. So we move it out, and leave one that does nothing in its place.
    """

    _fields_ = (("state", c_void_p * 2), ("manage", c_void_p), ("invoke", c_void_p))
    _DESTROY = 3
    _HARMLESS = ctypes.cast(ctypes.CDLL(None).getpid, c_void_p).value

    @classmethod
    def take(cls, done: int) -> _MovedCallback:
        original = cls.from_address(done)
        moved = cls.from_buffer_copy(original)
        original.manage = original.invoke = cls._HARMLESS
        _run_done(done)  # which frees it, in the releases where it is on the heap
        return moved

    def __call__(self) -> None:
        itself = ctypes.addressof(self)
        CFUNCTYPE(None, c_void_p)(self.invoke)(itself)
        CFUNCTYPE(None, c_void_p, c_void_p, c_int)(self.manage)(itself, itself, self._DESTROY)


class Buffer(NamedTuple):
    """An input or output of a running op, valid until the op finishes."""

    position: int
    dtype: Any
    shape: Shape
    address: int

    def read(self) -> bytes:
        return ctypes.string_at(self.address, prod(self.shape) * self.dtype.size)


class Run:
    """One execution of an op. It may go on in any thread, and must end with `finish`."""

    def __init__(self, context: int, done: int) -> None:
        self._context = context
        self._done = partial(_run_done, done) if _DONE_IS_DURABLE else _MovedCallback.take(done)
        self._status = _new_status()
        self._tensors: list[int | None] = []
        self.output_count: int = _count_outputs(context)

    def iteration(self) -> int:
        return int(_iteration(self._context))

    def input(self, position: int) -> Buffer:
        tensor = c_void_p()
        _get_input(self._context, position, ctypes.byref(tensor), self._status)
        self._keep(tensor.value)
        shape = tuple([_dimension(tensor, axis) for axis in range(_rank_of(tensor))])
        return Buffer(position, tf.as_dtype(_type_of(tensor)), shape, _data_of(tensor) or 0)

    def allocate(self, position: int, dtype: Any, shape: Shape) -> Buffer:
        dimensions, nbytes = (c_int64 * len(shape))(*shape), prod(shape) * dtype.size
        layout = dtype.as_datatype_enum, dimensions, len(shape), nbytes
        tensor = _allocate_output(self._context, position, *layout, self._status)
        self._keep(tensor)
        return Buffer(position, dtype, shape, _data_of(tensor) or 0)

    def _keep(self, tensor: int | None) -> None:
        _check(self._status)
        self._tensors.append(tensor)

    def finish(self, code: int = 0, message: str = "") -> None:
        if code:
            _set_status(self._status, code, message.encode(errors="replace"))
            _fail(self._context, self._status)
        for tensor in self._tensors:
            _delete_tensor(tensor)
        _delete_status(self._status)
        self._done()


def _check(status: int) -> None:
    if _code(status):
        raise RuntimeError(_message(status).decode())


def define_op(name: str, specs: dict[str, list[str]], begin: Callable[[Run], None]) -> None:
    """A stateful op with an async CPU kernel. `specs` lists each "Attr", "Input" and "Output"."""
    status = _new_status()
    op = _bind("NewOpDefinitionBuilder", c_void_p, c_char_p)(name.encode())
    for part, texts in specs.items():
        for text in texts:
            _bind(f"OpDefinitionBuilderAdd{part}", None, c_void_p, c_char_p)(op, text.encode())
    _bind("OpDefinitionBuilderSetIsStateful", None, c_void_p, c_bool)(op, True)
    _bind("RegisterOpDefinition", None, c_void_p, c_void_p)(op, status)
    _check(status)

    compute = _Compute(lambda _, context, done: begin(Run(context, done)))
    _registered.append(compute)
    new_kernel = _bind("NewAsyncKernelBuilder", c_void_p, c_char_p, c_char_p, *[c_void_p] * 3)
    kernel = new_kernel(name.encode(), b"CPU", None, compute, None)
    _bind("RegisterKernelBuilder", None, c_char_p, c_void_p, c_void_p)(
        name.encode(), kernel, status
    )
    _check(status)
    _delete_status(status)
