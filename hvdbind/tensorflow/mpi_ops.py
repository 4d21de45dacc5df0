"""The collectives on TensorFlow's tensors, in eager code, `tf.function` and TF1 graphs.

In place means a variable, and handles are for eager code. In a graph a name includes its name
scope, unless `ignore_name_scope` is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdbind.common import *  # noqa: F403 (programs also reach these names through this module)
from hvdbind.common import collectives
from hvdbind.common.api import Collectives
from hvdbind.common.collectives import Call
from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.common.gradients import refusal
from hvdbind.common.handles import Collecting
from hvdbind.common.handles import poll as poll
from hvdbind.common.handles import synchronize as synchronize
from hvdbind.common.messages import NO_GRADIENT_OF_A_MESSAGE, Route
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.validation import is_empty
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    REDUCESCATTER,
    Average,
)
from hvdbind.tensorflow import adapter, graph, messages
from hvdbind.tensorflow.adapter import TENSORFLOW, as_tensorflow_errors, to_tensor
from hvdbind.tensorflow.compression import Compression
from hvdbind.tensorflow.gradients import (
    Calculus,
    as_tensors,
    differentiable,
    is_on_a_tape,
    plain,
    with_gradient,
)
from hvdbind.tensorflow.place_ops import *  # noqa: F403
from hvdbind.tensorflow.reductions import Devices, reduce_dense, reduce_mixed


class _TensorFlowCollectives(Collectives[Tensor]):
    def _overwrite(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = plain(call, _variables(tensors))
        assigned = [variable.assign(result) for variable, result in zip(tensors, results)]
        return list(tensors) if tf.executing_eagerly() else assigned

    def _start(self, call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> Handle:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "Handles are for eager code. In a graph, call the blocking form: "
                "ops that do not depend on each other overlap by themselves."
            )
        inputs = as_tensors(tensors)
        if in_place:
            return adapter.start(call, inputs, _variables(tensors))
        refuse = refusal(
            f"An async {call.kind} has no gradient. Call the blocking form, or apply "
            "tf.stop_gradient to the input."
        )
        handle = adapter.start(call, inputs)
        return Collecting(handle, lambda results: with_gradient(results, inputs, refuse))


def _variables(values: Sequence[Tensor]) -> Sequence[Tensor]:
    if not all(hasattr(value, "assign") for value in values):
        raise TypeError(
            "An op in place takes variables. For tensors, drop the trailing underscore."
        )
    return values


def _scoping(ignore_name_scope: bool) -> dict[str, bool]:
    return {"ignore_name_scope": ignore_name_scope}


_ops = _TensorFlowCollectives(TENSORFLOW)

allreduce_ = _ops.allreduce_
allreduce_async = _ops.allreduce_async
allreduce_async_ = _ops.allreduce_async_
grouped_allreduce_ = _ops.grouped_allreduce_
grouped_allreduce_async = _ops.grouped_allreduce_async
grouped_allreduce_async_ = _ops.grouped_allreduce_async_
allgather_async = _ops.allgather_async
grouped_allgather_async = _ops.grouped_allgather_async
broadcast_async = _ops.broadcast_async
broadcast_async_ = _ops.broadcast_async_
alltoall_async = _ops.alltoall_async
reducescatter_async = _ops.reducescatter_async
grouped_reducescatter_async = _ops.grouped_reducescatter_async
local_rank_zero_first = _ops.local_rank_zero_first


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor:
    """Returns a tensor that combines the ranks' tensors element by element.

    Of IndexedSlices it gathers the rows. `op` is Average, which is the default, Sum, Min, Max,
    Product or Adasum. `average` is an older way to choose between the first two. The inputs are
    multiplied by `prescale_factor` and the result by `postscale_factor`. `compression` shrinks the
    tensor while it travels. Every member of `process_set` must make the call. Ops pair up by
    `name`, and unnamed ones by their order. In a graph a name includes its name scope, unless
    `ignore_name_scope`. `device_dense` and `device_sparse` place the ops of the Horovod engine.

    The gradient is an allreduce with the same `op`, as in Horovod. That is the true one only for
    Average and Sum, so apply `tf.stop_gradient` to the input of any other.

    Raises InvalidArgumentError for a bad argument, or ValueError while tracing, and
    FailedPreconditionError if the ranks' arguments differ or a member has left the job.
    """
    call = Call(
        ALLREDUCE,
        name,
        process_set,
        op,
        average,
        prescale_factor,
        postscale_factor,
        hints=_scoping(ignore_name_scope),
    )
    return reduce_mixed(call, [tensor], compression, Devices(device_dense, device_sparse))[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Tensor]:
    """As `allreduce`, but takes a list of `tensors` as one op and returns a list."""
    call = Call(
        ALLREDUCE,
        name,
        process_set,
        op,
        average,
        prescale_factor,
        postscale_factor,
        hints=_scoping(ignore_name_scope),
    )
    devices = Devices(device_dense, device_sparse)
    return [] if is_empty(tensors) else reduce_mixed(call, tensors, compression, devices)


def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    exact_gradient: bool = False,
) -> Tensor:
    """Reduces like `allreduce`, and returns only this rank's share of the rows.

    The lowest ranks get any extra rows, and `op` cannot be Adasum. Over N ranks it passes back N
    times the true gradient, as Horovod does, unless `exact_gradient` is given.
    """
    call = Call(
        REDUCESCATTER,
        name,
        process_set,
        op,
        None,
        prescale_factor,
        postscale_factor,
        exact_gradient=exact_gradient,
        hints=_scoping(ignore_name_scope),
    )
    return reduce_dense(call, [tensor], compression, device_dense)[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    ignore_name_scope: bool = False,
    *,
    exact_gradient: bool = False,
) -> list[Tensor]:
    """As `reducescatter`, but takes a list of `tensors` as one op and returns a list."""
    call = Call(
        REDUCESCATTER,
        name,
        process_set,
        op,
        None,
        prescale_factor,
        postscale_factor,
        exact_gradient=exact_gradient,
        hints=_scoping(ignore_name_scope),
    )
    return [] if is_empty(tensors) else reduce_dense(call, tensors, compression, device_dense)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    exact_gradient: bool = False,
) -> Tensor:
    """Returns the ranks' tensors joined along the first dimension, which may differ.

    Over N ranks it passes back 1/N of the true gradient, as Horovod does, unless `exact_gradient`
    is given. The other arguments and the errors are those of `allreduce`.
    """
    arguments = name, ignore_name_scope, process_set
    return grouped_allgather([tensor], *arguments, exact_gradient=exact_gradient)[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    exact_gradient: bool = False,
) -> list[Tensor]:
    """As `allgather`, but takes a list of `tensors` as one op and returns a list."""
    hints = _scoping(ignore_name_scope)
    call = Call(ALLGATHER, name, process_set, exact_gradient=exact_gradient, hints=hints)
    return differentiable(call, tensors)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    exact_gradient: bool = False,
) -> Tensor:
    """Returns the values that `tensor` has on the global rank `root_rank`.

    Over N ranks it passes back 1/N of the true gradient, as Horovod does, unless `exact_gradient`
    is given. The other arguments and the errors are those of `allreduce`.
    """
    call = Call(
        BROADCAST,
        name,
        process_set,
        root_rank=root_rank,
        exact_gradient=exact_gradient,
        hints=_scoping(ignore_name_scope),
    )
    return differentiable(call, [tensor])[0]


def broadcast_(
    variables: Tensor | Sequence[Tensor],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """As `broadcast`, but assigns to `variables` and returns them.

    It takes a list of them, as in Horovod, or one.
    """
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    if isinstance(variables, (list, tuple)):
        return _ops._overwrite(call, variables)
    return _ops._overwrite(call, [variables])[0]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` rows of `tensor` to member i, and returns the rows that arrive here.

    Given `splits`, it also returns how many came from each member. Without it every member gets an
    equal part. The other arguments and the errors are those of `allreduce`.
    """
    call = Call(ALLTOALL, name, process_set, splits=splits, hints=_scoping(ignore_name_scope))
    output, received = differentiable(call, [tensor])
    return output if splits is None else (output, received)


def barrier(process_set: ProcessSet = global_process_set) -> Any:
    """Returns once every member of `process_set` has called it. In a graph, returns the op."""
    if not tf.executing_eagerly():
        return graph.barrier(process_set)
    adapter.start(Call(BARRIER, None, process_set), (), blocking=True).wait()
    return None


def join(device: int = -1) -> Tensor:
    """Blocks until every rank has joined, and returns the last one to do so, as a tensor.

    `device` has no effect in TensorFlow.
    """
    if not tf.executing_eagerly():
        return graph.join()
    with as_tensorflow_errors():
        return tf.constant(collectives.join())


# Messages, reduce, gather and scatter.


class _TensorFlowOps(DirectedOps[Tensor]):
    _errors = staticmethod(as_tensorflow_errors)
    _last_sent: Tensor = None  # a scalar that a tape takes for a function of that message

    def _is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def _trace(self, route: Route, tensor: Any) -> Any:
        return messages.node(route, tensor, self._sendrecv)

    def _describe(self, like: Any) -> Spec:
        return super()._describe(messages.as_template(like))

    def _exchanged(self, route: Route, result: Tensor, tensor: Any, source_wants: bool) -> Tensor:
        if not is_on_a_tape(sources := as_tensors([tensor])):
            return result
        return messages.differentiable(route, sources[0], lambda _: result, self._sendrecv)

    def _take(self, tensor: Any) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "reduce, gather, scatter and async messages are for eager code. Call them outside "
                "the graph, or use a collective or a blocking send, recv or sendrecv in it."
            )
        return None if tensor is None else as_tensors([tensor])[0]

    def _wait(self, handle: Handle) -> list[Any]:
        with as_tensorflow_errors():
            return handle.wait()

    def _give(self, result: Any, like: Any) -> Tensor:
        return to_tensor(result)

    def _wants_gradient(self, tensor: Any) -> bool:
        return tf.is_tensor(tensor) and is_on_a_tape(as_tensors([tensor]))

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        """A tape knows by itself whether it wants a gradient."""
        if not (tf.is_tensor(tensor) and (result.dtype.is_floating or result.dtype.is_complex)):
            return result

        def gradient(grad: Tensor) -> Any:
            return backward(Calculus(), tf.convert_to_tensor(grad))

        return with_gradient(result, as_tensors([tensor]), gradient)

    def _sending(self, tensor: Any) -> None:
        if self._wants_gradient(tensor):
            self._last_sent = self._track(tf.zeros([]), tensor, True, NO_GRADIENT_OF_A_MESSAGE)

    def _received(self, result: Tensor, wanted: bool) -> Tensor:
        """A tape only follows paths to its own sources, and a message that left is such a path."""
        source = self._last_sent if wanted else None
        return self._track(result, source, wanted, NO_GRADIENT_OF_A_MESSAGE)


directed_ops = _TensorFlowOps(TENSORFLOW)
