"""The ops that Horovod lacks: send, recv, sendrecv, reduce, gather and scatter.

A binding exports these methods as its functions. Only the blocking messages can be compiled. Since
no Horovod program is tuned to these ops, their gradient is the true one or an error.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable, Generic, TypeVar

from hvdbind.common import job, messages
from hvdbind.common.collectives import Call
from hvdbind.common.gradients import Calculus, refusal
from hvdbind.common.handles import Collecting, has_failed, issue_single
from hvdbind.common.messages import NEEDS_LIKE, NO_GRADIENT_OF_A_MESSAGE, Route
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.engine import FlaggedHandle, Handle
from hvdbind.contract.framework import Framework, Spec
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    GATHER,
    RECV,
    REDUCE,
    SCATTER,
    SEND,
    SENDRECV,
    Average,
)

T = TypeVar("T")
Finish = Callable[[FlaggedHandle, list[Any]], Any]  # from the engine's results to the caller's
Backward = Callable[[Calculus, Any], Any]  # from a result's gradient to the input's, or to None

_NO_GRADIENT_OF_REDUCE, _NO_GRADIENT_OF_GATHER = (
    refusal(
        f"The result of {kind} cannot be differentiated, since only the root has it and the other "
        f"ranks' inputs would get no gradient. Use {remedy}, and differentiate on every rank."
    )
    for kind, remedy in [(REDUCE, ALLREDUCE), (GATHER, ALLGATHER)]
)


class DirectedOps(Generic[T]):
    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def _is_tracing(self) -> bool:
        return False

    def _trace(self, route: Route, tensor: Any) -> Any:
        """Adds a blocking message to the graph. The `tensor` of a recv is its `like`."""
        raise NotImplementedError

    def _refuse_unknown_shape(self) -> None:
        """For a recv without `like` that is being traced."""
        raise RuntimeError(NEEDS_LIKE)

    def _describe(self, like: Any) -> Spec:
        return self._framework.describe(self._take(like), False)

    def _take(self, tensor: Any) -> Any:
        """A caller's tensor, or None, as the framework's adapter needs it. Raises in a graph."""
        return tensor

    def _give(self, result: Any, like: Any) -> Any:
        """The reverse, for a result. `like` is the caller's input, or None."""
        return result

    def _errors(self) -> AbstractContextManager[object]:
        """Turns the engine's errors into the framework's."""
        return nullcontext()

    def _wants_gradient(self, tensor: Any) -> bool:
        return False

    def _tells_root(self, tensor: Any) -> bool | None:
        """Whether the input wants a gradient, or None if a root could do nothing with the news."""
        return None

    def _track(self, result: T, tensor: Any, wanted: bool, backward: Backward) -> T:
        """Makes `result` differentiable. `wanted` says whether the tensor that it is from asks."""
        return result

    def _sending(self, tensor: Any) -> None:
        """For a framework that must know on this side that a message cuts a gradient."""

    def _received(self, result: T, wanted: bool) -> T:
        """A message, with its gradient refused. `wanted` says whether the sender's tensor asks."""
        return self._track(result, None, wanted, NO_GRADIENT_OF_A_MESSAGE)

    def _exchanged(self, route: Route, result: T, tensor: Any, source_wants: bool) -> T:
        """Makes a sendrecv differentiable. A gradient goes only to a rank that asks for it."""
        wants = self._wants_gradient(tensor)

        def backward(_: Calculus, grad: Any) -> Any:
            return self._sendrecv(route.of_derivative().reversed(source_wants, wants), grad)

        return self._track(result, tensor, wants or source_wants, backward)

    def _start(self, call: Call, tensors: list[Any], blocking: bool) -> FlaggedHandle:
        return job.dispatcher.start(self._framework, call, tensors, False, blocking)

    def _wait(self, handle: Handle) -> list[Any]:
        """A binding that has `_errors` applies them here."""
        return handle.wait()

    def _run(self, call: Call, tensors: list[Any], finish: Finish) -> Any:
        handle = self._start(call, tensors, True)
        return finish(handle, self._wait(handle))

    def _run_async(self, call: Call, tensors: list[Any], finish: Finish) -> int:
        return self._issue(self._start(call, tensors, False), finish)

    def _issue(self, handle: FlaggedHandle, finish: Finish) -> int:
        return issue_single(Collecting(handle, lambda got: [finish(handle, got)], self._errors))

    def send(
        self, tensor: T, dest_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:  # fmt: skip
        """Gives `tensor` to the global rank `dest_rank`, and returns once that has called `recv`.

        It involves only those two ranks, which must both be in `process_set`. Messages pair up by
        `name`, and unnamed ones in the order in which they are sent. It works under `jax.jit`, in
        `tf.function` and in `torch.compile`, where it keeps its place among the collectives.

        No gradient comes back, so use `sendrecv` to train. JAX and `tf.function` refuse a tensor
        that is being differentiated. In torch, the receiver does.

        Raises ValueError for a rank outside the set or for this one, and HorovodInternalError if
        the peer has left or joined, or if the two wait for each other.
        """
        if self._is_tracing():
            self._trace(Route(SEND, dest_rank, None, name, process_set), tensor)
        else:
            self._wait(self._send(tensor, dest_rank, name, process_set, True))

    def send_async(
        self, tensor: T, dest_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `send`, but returns a handle at once. Leave `tensor` alone until `synchronize`."""
        return self._issue(self._send(tensor, dest_rank, name, process_set, False), _nothing)

    def _send(
        self, tensor: T, dest_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
    ) -> FlaggedHandle:
        own = self._take(tensor)
        self._sending(tensor)
        call = Call(SEND, name, process_set, root_rank=dest_rank, flag=self._wants_gradient(tensor))
        return self._start(call, [own], blocking)

    def recv(
        self, source_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set, *, like: Any = None,
    ) -> T:  # fmt: skip
        """Returns a new tensor with what the global rank `source_rank` gives to `send`.

        It has the sender's shape and dtype, and is on this rank's current device of the sender's
        kind. The other arguments and the errors are those of `send`.

        `like` is a tensor, a `jax.ShapeDtypeStruct` or a `tf.TensorSpec` that says which shape and
        dtype to expect. Its values are not read, and the result is on its device. A message that
        differs is dropped, and raises ValueError or the compiled code's own kind of error.
        `jax.jit` and `tf.function` need `like`, and without it `torch.compile` ends its graph.

        A backward pass that would have to cross the message raises NotImplementedError. Under
        `torch.compile` with gradients enabled, the `recv` of such a message raises already. If an
        exception such as Ctrl-C ends the wait in eager code, the next such `recv` gets the message.
        """
        route = Route(RECV, None, source_rank, name, process_set)
        if self._is_tracing():
            if like is not None:
                result: T = self._trace(route, like)
                return result
            self._refuse_unknown_shape()
        return self._recv(route, like)

    def _recv(self, route: Route, like: Any) -> T:
        finish, call = self._expecting(route, like), route.receiving()
        handle = messages.start_recv(self._framework, call, True)
        try:
            results = self._wait(handle)
        except BaseException:
            if not has_failed(handle):
                messages.keep_for_next_recv(call, handle)
            raise
        result: T = finish(handle, results)
        return result

    def recv_async(
        self, source_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set, *, like: Any = None,
    ) -> int:  # fmt: skip
        """As `recv`, but returns a handle at once, for which `synchronize` gives the tensor."""
        route = Route(RECV, None, source_rank, name, process_set)
        finish = self._expecting(route, like)
        return self._issue(messages.start_recv(self._framework, route.receiving(), False), finish)

    def _expecting(self, route: Route, like: Any) -> Finish:
        def finish(handle: FlaggedHandle, results: list[Any]) -> T:
            if expected:
                with self._errors():
                    arrived = self._framework.describe(results[0], False)
                    messages.check_arrival(route, arrived, expected)
            return self._received(self._give(results[0], like), handle.is_flagged())

        self._take(None)
        expected = None if like is None else self._describe(like)
        return finish

    def sendrecv(
        self, tensor: T, dest_rank: int | None, source_rank: int | None, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:  # fmt: skip
        """Sends `tensor` to `dest_rank`, and returns a new tensor with what `source_rank` sends.

        Both messages travel at once, so a ring of any size cannot deadlock, and a rank may name
        itself as both. At the end of a chain either rank may be None. With no `dest_rank` nothing
        is sent, and with no `source_rank` the result is zeros. The peers may also use `send` and
        `recv`. It works under `jax.jit`, in `tf.function` and in `torch.compile`.

        The message that arrives must have the shape and dtype of `tensor`, which serves as the
        `like` of `recv`. The other arguments and the errors are those of `send` and `recv`.

        In torch, TensorFlow and JAX the gradient is the true one, and travels the other way, so
        the peers must differentiate their own `sendrecv` too. In torch and TensorFlow each rank's
        loss must therefore depend on the result, even on the zeros at the end of a chain: add
        boundary values to those, and do not replace them. JAX also has `jvp` and `vmap`, under
        which the whole batch is one message.
        """
        return self._sendrecv(Route(SENDRECV, dest_rank, source_rank, name, process_set), tensor)

    def _sendrecv(self, route: Route, tensor: T) -> T:
        result: T = (self._trace if self._is_tracing() else self._exchange)(route, tensor)
        return result

    def _exchange(self, route: Route, tensor: T) -> T:
        own, wants = self._take(tensor), self._wants_gradient(tensor)
        with self._errors():
            route = route.checked()
            arrival = messages.exchange(self._framework, route, own, None, wants)
        result = self._give(arrival.tensor, tensor)
        return self._exchanged(route, result, tensor, arrival.wants_gradient)

    def reduce(
        self, tensor: T, root_rank: int, op: int = Average, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:  # fmt: skip
        """Returns what `allreduce` would on the global rank `root_rank`, and None on the others.

        The other arguments and the errors are those of `allreduce`. A backward pass through the
        result raises NotImplementedError, since the other ranks would get no gradient.
        """
        call = Call(REDUCE, name, process_set, op, root_rank=root_rank)
        result: T | None = self._run(*self._to_root(call, tensor, _NO_GRADIENT_OF_REDUCE))
        return result

    def reduce_async(
        self, tensor: T, root_rank: int, op: int = Average, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `reduce`, but returns a handle for `synchronize` at once."""
        call = Call(REDUCE, name, process_set, op, root_rank=root_rank)
        return self._run_async(*self._to_root(call, tensor, _NO_GRADIENT_OF_REDUCE))

    def gather(
        self, tensor: T, root_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:  # fmt: skip
        """Returns what `allgather` would on the global rank `root_rank`, and None on the others.

        The first dimension may differ between ranks, or be 0. The other arguments and the errors
        are those of `allgather`. As with `reduce`, a backward pass through the result raises.
        """
        call = Call(GATHER, name, process_set, root_rank=root_rank)
        result: T | None = self._run(*self._to_root(call, tensor, _NO_GRADIENT_OF_GATHER))
        return result

    def gather_async(
        self, tensor: T, root_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `gather`, but returns a handle for `synchronize` at once."""
        call = Call(GATHER, name, process_set, root_rank=root_rank)
        return self._run_async(*self._to_root(call, tensor, _NO_GRADIENT_OF_GATHER))

    def _to_root(self, call: Call, tensor: T, refuse: Backward) -> tuple[Call, list[Any], Finish]:
        def finish(handle: FlaggedHandle, results: list[Any]) -> T:
            """A root without peers gets its own tensor back, so it does know the gradient."""
            backward = (lambda _, grad: grad) if call.process_set.size() == 1 else refuse
            wanted = flag is not None and handle.is_flagged()
            return self._track(self._give(results[0], tensor), tensor, wanted, backward)

        flag, own = self._tells_root(tensor), self._take(tensor)
        return call._replace(flag=flag), [own], finish if _is_root(call.root_rank) else _nothing

    def scatter(
        self, tensor: T | None, root_rank: int, splits: Any = None, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:  # fmt: skip
        """Returns this rank's rows of the `tensor` of the global rank `root_rank`.

        The root's `splits` has the number of rows for each member. Without it the rows are shared
        evenly, and the lowest ranks get any extra. The other ranks' `tensor` and `splits` are not
        read, and may be None. The result is on this rank's current device of the root's kind.

        The other arguments and the errors are those of `alltoall`. The gradient is a gather, so
        every member must differentiate its result.
        """
        result: T = self._run(*self._scatter(tensor, root_rank, splits, name, process_set))
        return result

    def scatter_async(
        self, tensor: T | None, root_rank: int, splits: Any = None, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `scatter`, but returns a handle for `synchronize` at once."""
        return self._run_async(*self._scatter(tensor, root_rank, splits, name, process_set))

    def _scatter(
        self, tensor: T | None, root_rank: int, splits: Any, name: str | None,
        process_set: ProcessSet,
    ) -> tuple[Call, list[Any], Finish]:  # fmt: skip
        def backward(calculus: Calculus, grad: Any) -> Any:
            whole = self.gather(grad, root_rank, name and f"{name}.gradient", process_set)
            return None if whole is None else calculus.pad_rows(whole, own.shape[0])

        def finish(handle: FlaggedHandle, results: list[Any]) -> T:
            return self._track(self._give(results[0], None), tensor, handle.is_flagged(), backward)

        is_root = _is_root(root_rank)
        own = self._take(tensor if is_root else None)
        call = Call(SCATTER, name, process_set, root_rank=root_rank)
        if not is_root:
            return call, [], finish
        return call._replace(splits=splits, flag=self._wants_gradient(tensor)), [own], finish


def _nothing(handle: Handle, results: list[Any]) -> None:
    """What a rank that only sends gets."""


def _is_root(root_rank: Any) -> bool:
    return bool(root_rank == job.current().place.rank)
