"""A send, a recv or a sendrecv as a node of a function, and the gradients of messages."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any, Callable

import tensorflow as tf

from hvdbind.common import validation
from hvdbind.common.collectives import Call
from hvdbind.common.messages import NO_GRADIENT_OF_A_MESSAGE, Route
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import RECV, SEND
from hvdbind.tensorflow import c_api, compiled, naming, python_op
from hvdbind.tensorflow.adapter import check_is_tensor
from hvdbind.tensorflow.c_api import Run
from hvdbind.tensorflow.gradients import as_tensors, has_gradient, is_on_a_tape
from hvdbind.tensorflow.stamps import Stamps
from hvdbind.tensorflow.tracing import (
    as_written,
    compiled_like_forward,
    is_compiled,
    is_saving_a_gradient,
    sizes_of,
)
from hvdbind.xla import ffi
from hvdbind.xla.messages import instruction

SendRecv = Callable[[Route, Tensor], Tensor]  # one that is differentiable, eagerly or in a graph

# The op for a function that XLA does not compile. It runs the handler that XLA would.

OP_TYPE = "HvdbindMessage"


def _begin(run: Run) -> None:
    """A message blocks, so it gets a thread and holds none of TensorFlow's."""
    kind, text = json.loads(run.input(0).read())
    given = run.input(1)
    result = run.allocate(0, given.dtype, (0,) if kind == SEND else given.shape)
    operands = [] if kind == RECV else [_as_xla_buffer(given)]
    results = [] if kind == SEND else [_as_xla_buffer(result)]

    def carry_out() -> bytes:
        ffi.handler_of(text)(operands, results)
        return b""

    threading.Thread(target=partial(run.finish, carry_out, tf.int32), daemon=True).start()


def _as_xla_buffer(buffer: c_api.Buffer) -> ffi.Buffer:
    return ffi.Buffer(buffer.dtype.name, buffer.shape, buffer.address)


c_api.define_op(
    OP_TYPE,
    {
        "Attr": ["T: type", "N: int >= 0"],
        "Input": ["instruction: uint8", "tensor: T", "tokens: N * resource"],
        "Output": ["result: T", "nothing: int32"],
    },
    _begin,
)


def _create(route: Route, tensor: Tensor) -> Tensor:
    """Either op writes the fence, which keeps its place among the collectives."""
    if compiled.is_on():
        wanted = [] if route.kind == SEND else [compiled.Result(tensor.dtype, sizes_of(tensor))]
        operands = [] if route.kind == RECV else [tensor]
        return next(iter(compiled.custom_call(instruction(route), operands, wanted)), None)
    text = json.dumps([route.kind, instruction(route)]).encode()
    tokens = [] if is_saving_a_gradient() else [naming.token(*naming.FENCE)]
    value = tf.compat.v1.AttrValue
    attrs = {"T": value(type=tensor.dtype.as_datatype_enum), "N": value(i=len(tokens))}
    with tf.device("CPU:0"):
        inputs = [tf.constant(list(text), tf.uint8), tensor, *tokens]
        graph = tf.compat.v1.get_default_graph()
        result = graph.create_op(OP_TYPE, inputs, [tensor.dtype, tf.int32], attrs=attrs).outputs[0]
    result.set_shape([0] if route.kind == SEND else tensor.shape)
    return result


def as_template(like: Any) -> Any:
    """A tensor in place of a TensorSpec."""
    if not isinstance(like, tf.TensorSpec):
        return like
    if not like.shape.is_fully_defined():
        raise ValueError(
            f"`like` must have a whole shape, not {like.shape}. Pass a tensor instead."
        )
    return tf.zeros(like.shape, like.dtype)


@as_written
def node(route: Route, value: Any, sendrecv: SendRecv) -> Tensor:
    """The `value` of a recv is its `like`."""
    if not naming.has_program_order():
        raise RuntimeError("A TF1 graph would not keep messages in order. Use tf.function.")
    route = route.checked()
    (tensor,) = as_tensors([as_template(value) if route.kind == RECV else value])
    check_is_tensor(tensor)
    validation.check_dtypes([Spec(tensor.dtype.name, (), "cpu")])
    compiled.check(Call(route.kind), [tensor])
    if route.kind == RECV:
        return _after_messages(_create(route, tf.stop_gradient(tensor)))
    if not has_gradient(tensor) or tensor.op.type in ("Const", "StopGradient"):
        return _create(route, tensor)
    if route.kind == SEND:
        _cut_gradient(tensor)
        return _create(route, tensor)
    _order_backward_functions()
    return differentiable(route, tensor, partial(_create, route), sendrecv)


# Gradients.
#
# TensorFlow takes them in an order that depends on all of the graph, which may differ between
# ranks. So each message passes a scalar, the link, to the next. It has no value, and only makes a
# backward pass visit the messages, in the reverse of the program's order.

_eager = threading.local()


def _link_holder() -> Any:
    return _eager if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _last_link() -> Tensor:
    return getattr(_link_holder(), "hvdbind_link", tf.zeros([]))


@as_written
def differentiable(
    route: Route, tensor: Tensor, forward: Callable[[Tensor], Tensor], sendrecv: SendRecv
) -> Tensor:
    was_compiled = is_compiled()

    def exchange(given: Tensor, _: Tensor) -> Any:
        stamps = Stamps.of(given, received := forward(given))

        def backward(grad: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
            dense = tf.zeros_like(given) if grad is None else tf.convert_to_tensor(grad)
            with (
                compiled_like_forward(was_compiled),
                tf.control_dependencies([later] * (later is not None)),
            ):
                stamped = sendrecv(route.of_derivative().reversed(), stamps.attach(dense))
                found = stamps.detach(stamped, given, route.dest)
            with tf.control_dependencies([found]):
                return found, tf.constant(0.0)

        return (received, tf.zeros([])), backward

    result, _link_holder().hvdbind_link = tf.custom_gradient(exchange)(tensor, _last_link())
    return result


@cache
def _order_backward_functions() -> None:
    """For a tape outside a function, TensorFlow builds a gradient whose ops have no order at all.

    No link leaves a loop or an inner function, so the gradients of two could otherwise be swapped.
    """
    from tensorflow.python.framework.auto_control_deps import AutomaticControlDependencies
    from tensorflow.python.ops import gradients_util

    differentiate, fence = gradients_util._GradientsHelper, naming.token(*naming.FENCE)

    @wraps(differentiate)
    def in_program_order(*args: Any, **kwargs: Any) -> Any:
        captures = getattr(kwargs.get("src_graph"), "external_captures", ())
        has_order = tf.compat.v1.get_default_graph()._add_control_dependencies
        needs_order = not has_order and any(handle is fence for handle in captures)
        with AutomaticControlDependencies() if needs_order else nullcontext():
            return differentiate(*args, **kwargs)

    gradients_util._GradientsHelper = in_program_order


@python_op.register("no_gradient_of_a_message")
def _refuse(inputs: Any) -> Sequence[float]:
    NO_GRADIENT_OF_A_MESSAGE()


def _cut_gradient(sent: Tensor) -> None:
    """A tape outside the function is unknown here, so a pass from a later recv fails as it runs."""
    if is_on_a_tape([sent]):
        NO_GRADIENT_OF_A_MESSAGE()
    was_compiled = is_compiled()

    def backward(_: Tensor) -> Tensor:
        with compiled_like_forward(was_compiled):
            return tf.zeros_like(sent) + tf.cast(python_op.call(_refuse)[0], sent.dtype)

    cut = tf.custom_gradient(lambda _: (tf.zeros([]), backward))(sent)
    _link_holder().hvdbind_link = _last_link() + cut


def _after_messages(received: Tensor) -> Tensor:
    if not has_gradient(received):
        return received
    return tf.custom_gradient(lambda _: (received, lambda _: tf.zeros([])))(_last_link())
