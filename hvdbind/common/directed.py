"""The ops that Horovod lacks: send, recv, reduce, gather and scatter.

A binding exports these methods as its functions. They are for eager code. Since no Horovod program
is tuned to them, their gradient is the true one or an error.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable, Generic, TypeVar, cast

from hvdbind.common import job
from hvdbind.common.collectives import Call
from hvdbind.common.gradients import Calculus, refusal
from hvdbind.common.handles import Collecting, has_failed, issue_single
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.engine import FlaggedHandle, Handle
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, GATHER, RECV, REDUCE, SCATTER, SEND, Average

T = TypeVar("T")
Finish = Callable[[FlaggedHandle, list[Any]], Any]  # from the engine's results to the caller's
Backward = Callable[[Calculus, Any], Any]  # from a result's gradient to the input's, or to None

NO_GRADIENT_OF_A_MESSAGE = refusal(
    "No gradient passes through send and recv. Use alltoall, which is differentiable. Or send a "
    "tensor that is cut off with detach() or stop_gradient, and send any gradient back yourself."
)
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
        `name`, and unnamed ones in the order in which they are sent. No gradient comes back.

        Raises ValueError for a rank outside the set or for this one, and HorovodInternalError if
        the peer has left or joined, or if the two wait for each other.
        """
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
        self,
        source_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns a new tensor with what the global rank `source_rank` gives to `send`.

        It has the sender's shape and dtype, and is on this rank's current device of the sender's
        kind. The other arguments and the errors are those of `send`. A backward pass that would
        have to cross the message raises NotImplementedError. If an exception such as Ctrl-C ends
        the wait, the next such `recv` gets the message.
        """
        handle = self._recv(source_rank, name, process_set, True)
        try:
            result: T = self._message(handle, self._wait(handle))
        except BaseException:
            if not has_failed(handle):
                job.current().interrupted[source_rank, name, process_set.process_set_id] = handle
            raise
        return result

    def recv_async(
        self,
        source_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `recv`, but returns a handle at once, for which `synchronize` gives the tensor."""
        return self._issue(self._recv(source_rank, name, process_set, False), self._message)

    def _recv(
        self, source_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
    ) -> FlaggedHandle:
        self._take(None)
        earlier = job.connected().interrupted
        if earlier and (key := (source_rank, name, process_set.process_set_id)) in earlier:
            return cast(FlaggedHandle, earlier.pop(key))
        return self._start(Call(RECV, name, process_set, root_rank=source_rank), [], blocking)

    def _message(self, handle: FlaggedHandle, results: list[Any]) -> T:
        return self._received(self._give(results[0], None), handle.is_flagged())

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
