"""The part of TensorFlow's stable C API that defines an op, reached without headers or linking."""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from math import prod
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hvdbind.common.extension import parse_version
from hvdbind.contract.framework import Shape
from hvdbind.xla.ffi import status_of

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
_forward_input = _bind(
    "ForwardInputOrAllocateOutput",
    c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p, c_int, c_void_p, c_void_p,
)  # fmt: skip
_type_of = _bind("TensorType", c_int, c_void_p)
_rank_of = _bind("NumDims", c_int, c_void_p)
_dimension = _bind("Dim", c_int64, c_void_p, c_int)
_data_of = _bind("TensorData", c_void_p, c_void_p)
_delete_tensor = _bind("DeleteTensor", None, c_void_p)
_fail = _bind("OpKernelContext_Failure", None, c_void_p, c_void_p)
_run_done = _bind("RunAsyncOpKernelDoneCallback", None, c_void_p, quick=False)
_as_dtype = cache(tf.as_dtype)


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

    def view(self) -> NDArray[Any]:
        memory = ctypes.c_char * (prod(self.shape) * self.dtype.size)
        return np.frombuffer(memory.from_address(self.address), self.dtype.as_numpy_dtype)


class Run:
    """One execution of an op. It may go on in any thread, and must end with `finish` or `fail`."""

    def __init__(self, context: int, done: Callable[[], None]) -> None:
        self._context = context
        self._done = done
        self._inputs: dict[int, int | None] = {}  # TensorFlow's tensors, by position
        self._outputs: list[int | None] = []
        self.output_count: int = _count_outputs(context)
        self._status = _new_status()

    def iteration(self) -> int:
        return int(_iteration(self._context))

    def input(self, position: int) -> Buffer:
        tensor = self._inputs.get(position) or self._hold(position)
        shape = tuple([_dimension(tensor, axis) for axis in range(_rank_of(tensor))])
        return Buffer(position, _as_dtype(_type_of(tensor)), shape, _data_of(tensor) or 0)

    def allocate(self, position: int, dtype: Any, shape: Shape) -> Buffer:
        dimensions, nbytes = (c_int64 * len(shape))(*shape), prod(shape) * dtype.size
        layout = dtype.as_datatype_enum, dimensions, len(shape), nbytes
        tensor = _allocate_output(self._context, position, *layout, self._status)
        return Buffer(position, dtype, shape, self._keep(tensor))

    def overwrite(self, given: Buffer) -> Buffer:
        """An output like this input, in the input's own memory if nothing else refers to that."""
        position, shape, forwarded = c_int(given.position), given.shape, c_int()
        _delete_tensor(self._inputs.pop(given.position))  # which would count as a reference
        tensor = _forward_input(
            self._context, ctypes.byref(position), 1, given.position,
            (c_int64 * len(shape))(*shape), len(shape), ctypes.byref(forwarded), self._status,
        )  # fmt: skip
        address = self._keep(tensor)
        if forwarded.value < 0:
            self._hold(given.position)
        return Buffer(given.position, given.dtype, shape, address)

    def _hold(self, position: int) -> int | None:
        tensor = c_void_p()
        _get_input(self._context, position, ctypes.byref(tensor), self._status)
        _check(self._status)
        self._inputs[position] = tensor.value
        return tensor.value

    def _keep(self, output: int | None) -> int:
        """Returns its address."""
        _check(self._status)
        self._outputs.append(output)
        return int(_data_of(output) or 0)

    def finish(self, outcome: Callable[[], bytes], dtype: Any) -> None:
        """Puts the vector that `outcome` gives in the last output, or fails if it raises."""
        try:
            data = outcome()
            output = self.allocate(self.output_count - 1, dtype, (len(data) // dtype.size,))
            ctypes.memmove(output.address, data, len(data))
        except BaseException as error:
            self.fail(error)
        else:
            _release(self._inputs, self._outputs, self._status)
            self._done()

    def fail(self, error: BaseException) -> None:
        """A library may still write to a failed op's memory, until the engine lets go of us."""
        weakref.finalize(self, _release, self._inputs, self._outputs, self._status).atexit = False
        _fail_with(error, self._context, self._done)


def _release(inputs: dict[int, int | None], outputs: list[int | None], status: int) -> None:
    for tensor in (*inputs.values(), *outputs):
        _delete_tensor(tensor)
    _delete_status(status)


def _fail_with(error: BaseException, context: int, done: Callable[[], None]) -> None:
    status = _new_status()
    _set_status(status, *status_of(error))
    _fail(context, status)
    _delete_status(status)
    done()


def _compute(begin: Callable[[Run], None], _: int, context: int, callback: int) -> None:
    """ctypes would print an exception and drop it, and the op would never end."""
    done: Callable[[], None] = partial(_run_done, callback)
    run = None
    try:
        if not _DONE_IS_DURABLE:
            done = _MovedCallback.take(callback)
        run = Run(context, done)
        begin(run)
    except BaseException as error:
        if run:
            run.fail(error)
        else:
            _fail_with(error, context, done)


def _check(status: int) -> None:
    if _code(status):
        raise RuntimeError(_message(status).decode())


def define_op(name: str, specs: dict[str, list[str]], begin: Callable[[Run], None]) -> None:
    """A stateful op with an async CPU kernel. `specs` lists each "Attr", "Input" and "Output".

    If `begin` raises, the op fails.
    """
    status = _new_status()
    op = _bind("NewOpDefinitionBuilder", c_void_p, c_char_p)(name.encode())
    for part, texts in specs.items():
        for text in texts:
            _bind(f"OpDefinitionBuilderAdd{part}", None, c_void_p, c_char_p)(op, text.encode())
    _bind("OpDefinitionBuilderSetIsStateful", None, c_void_p, c_bool)(op, True)
    _bind("RegisterOpDefinition", None, c_void_p, c_void_p)(op, status)
    _check(status)

    compute = _Compute(partial(_compute, begin))
    _registered.append(compute)
    new_kernel = _bind("NewAsyncKernelBuilder", c_void_p, c_char_p, c_char_p, *[c_void_p] * 3)
    kernel = new_kernel(name.encode(), b"CPU", None, compute, None)
    _bind("RegisterKernelBuilder", None, c_char_p, c_void_p, c_void_p)(
        name.encode(), kernel, status
    )
    _check(status)
    _delete_status(status)
    tf.no_gradient(name)
