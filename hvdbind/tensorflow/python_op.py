"""A graph op that calls one of our Python functions, on either engine.

`tf.numpy_function` works only in the process that traced it. This op holds the function's name, so
a saved graph runs wherever the binding is imported.
"""

from __future__ import annotations

import json
import threading
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import c_api, compiled
from hvdbind.tensorflow.c_api import Run
from hvdbind.xla import ffi
from hvdbind.xla.ffi import Buffer

OP_TYPE = "HvdbindCall"


class Function(NamedTuple):
    """Saved graphs hold its name and arguments, so neither may change."""

    name: str
    run: Callable[..., Sequence[float]]  # takes a list of Buffers, and then the arguments
    # Takes the arguments. A call that may block gets a thread, and holds none of TensorFlow's.
    may_block: Callable[..., bool]


_functions: dict[str, Function] = {}


def register(
    name: str, may_block: Callable[..., bool] = lambda *_: False
) -> Callable[[Callable[..., Sequence[float]]], Function]:
    return lambda run: _functions.setdefault(name, Function(name, run, may_block))


def call(
    function: Function,
    *arguments: Any,
    tensors: Sequence[Tensor] = (),
    tokens: Sequence[Tensor] = (),
    length: int = 1,
) -> Tensor:
    """A float64 vector. The arguments must be JSON's. `tokens` order the op, as in naming.py.

    In compiled code it has `length` numbers, of which those that the function leaves out are 0.
    """
    if compiled.is_on():
        wanted = [compiled.Result(tf.float64, [length])]
        return compiled.custom_call(_in_xla(function.name, *arguments), tensors, wanted)[0]
    instruction = json.dumps([function.name, len(tensors), *arguments]).encode()
    value = tf.compat.v1.AttrValue
    attrs = {
        "T": value(list={"type": [t.dtype.base_dtype.as_datatype_enum for t in tensors]}),
        "N": value(i=len(tokens)),
    }
    with tf.device("CPU:0"):
        inputs = [tf.constant(list(instruction), tf.uint8), *tensors, *tokens]
        op = tf.compat.v1.get_default_graph().create_op(OP_TYPE, inputs, [tf.float64], attrs=attrs)
    return op.outputs[0]


@ffi.register("tensorflow.call")
def _in_xla(name: str, *arguments: Any) -> ffi.Handler:
    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        numbers, vector = _functions[name].run(operands, *arguments), results[0].view()
        vector[:] = [*numbers, *[0] * (len(vector) - len(numbers))]

    return run


@lru_cache(maxsize=4096)
def _decode(instruction: bytes) -> Any:
    return json.loads(instruction)


def _begin(run: Run) -> None:
    name, count, *arguments = _decode(run.input(0).read())
    function, inputs = _functions[name], list(map(run.input, range(1, 1 + count)))
    finish = partial(
        run.finish, lambda: array("d", function.run(inputs, *arguments)).tobytes(), tf.float64
    )
    if function.may_block(*arguments):
        threading.Thread(target=finish, daemon=True).start()
    else:
        finish()


c_api.define_op(
    OP_TYPE,
    {
        "Attr": ["T: list(type) >= 0", "N: int >= 0"],
        "Input": ["instruction: uint8", "tensors: T", "tokens: N * resource"],
        "Output": ["numbers: double"],
    },
    _begin,
)
