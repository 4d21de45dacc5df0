"""The public ops that Horovod lacks: send, recv, reduce, gather and scatter.

A binding exports these methods as its functions. They are for eager code. Since no Horovod program
is tuned to them, their gradient is the true one or an error.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable, Generic, NamedTuple, TypeVar, cast

from hvdbind.common import directed, job
from hvdbind.common.gradients import Calculus, refusal
from hvdbind.common.handles import Collecting, issue_single
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.engine import FlaggedHandle, Handle
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, GATHER, REDUCE, Average

T = TypeVar("T")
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


class _Pending(NamedTuple):
    """An op that has started."""

    handle: Handle
    finish: Callable[[list[Any]], Any]  # from the engine's results to the caller's


class DirectedOps(Generic[T]):
    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def _take(self, tensor: Any) -> Any:
        """A caller's tensor, or None, as the framework's adapter needs it. Raises in a graph."""
        return tensor

    def _give(self, result: Any, like: Any) -> Any:
        """The reverse, for a result. `like` is the caller's input, or None."""
        return result

    def _place(self) -> directed.Place:
        return directed.Place(self._framework)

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

    def _wait(self, pending: _Pending) -> Any:
        with self._errors():
            return pending.finish(pending.handle.wait())

    def _issue(self, pending: _Pending) -> int:
        return issue_single(
            Collecting(pending.handle, lambda results: [pending.finish(results)], self._errors)
        )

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
        return self._issue(self._send(tensor, dest_rank, name, process_set, False))

    def _send(
        self, tensor: T, dest_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
    ) -> _Pending:
        own = self._take(tensor)
        self._sending(tensor)
        arguments = dest_rank, name, process_set, blocking, self._wants_gradient(tensor)
        return _Pending(directed.send(self._place(), own, *arguments), lambda _: None)

    def recv(
        self,
        source_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns a new tensor with what the global rank `source_rank` gives to `send`.

        It has the sender's shape and dtype, and is on this rank's current device of the sender's
        kind. The other arguments and the errors are those of `send`. A backward pass that would
        have to cross the message raises NotImplementedError.
        """
        result: T = self._wait(self._recv(source_rank, name, process_set, True))
        return result

    def recv_async(
        self,
        source_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `recv`, but returns a handle at once, for which `synchronize` gives the tensor."""
        return self._issue(self._recv(source_rank, name, process_set, False))

    def _recv(
        self, source_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
    ) -> _Pending:
        def finish(results: list[Any]) -> T:
            return self._received(self._give(results[0], None), heard[0].wants_gradient)

        self._take(None)
        handle, heard = directed.recv(self._place(), source_rank, name, process_set, blocking)
        return _Pending(handle, finish)

    def reduce(
        self, tensor: T, root_rank: int, op: int = Average, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:  # fmt: skip
        """Returns what `allreduce` would on the global rank `root_rank`, and None on the others.

        The other arguments and the errors are those of `allreduce`. A backward pass through the
        result raises NotImplementedError, since the other ranks would get no gradient.
        """
        result: T | None = self._wait(self._reduce(tensor, root_rank, op, name, process_set, True))
        return result

    def reduce_async(
        self, tensor: T, root_rank: int, op: int = Average, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `reduce`, but returns a handle for `synchronize` at once."""
        return self._issue(self._reduce(tensor, root_rank, op, name, process_set, False))

    def _reduce(
        self, tensor: T, root_rank: int, op: int, name: str | None, process_set: ProcessSet,
        blocking: bool,
    ) -> _Pending:  # fmt: skip
        arguments = root_rank, op, name, process_set, blocking, self._tells_root(tensor)
        handle = directed.reduce(self._framework, self._take(tensor), *arguments)
        return self._for_root(handle, tensor, root_rank, process_set, _NO_GRADIENT_OF_REDUCE)

    def gather(
        self, tensor: T, root_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | None:  # fmt: skip
        """Returns what `allgather` would on the global rank `root_rank`, and None on the others.

        The first dimension may differ between ranks, or be 0. The other arguments and the errors
        are those of `allgather`. As with `reduce`, a backward pass through the result raises.
        """
        result: T | None = self._wait(self._gather(tensor, root_rank, name, process_set, True))
        return result

    def gather_async(
        self, tensor: T, root_rank: int, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `gather`, but returns a handle for `synchronize` at once."""
        return self._issue(self._gather(tensor, root_rank, name, process_set, False))

    def _gather(
        self, tensor: T, root_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
    ) -> _Pending:
        arguments = root_rank, name, process_set, blocking, self._tells_root(tensor)
        handle = directed.gather(self._framework, self._take(tensor), *arguments)
        return self._for_root(handle, tensor, root_rank, process_set, _NO_GRADIENT_OF_GATHER)

    def _for_root(
        self, handle: Handle, tensor: T, root_rank: int, process_set: ProcessSet, refuse: Backward
    ) -> _Pending:
        """A root without peers gets its own tensor back, so it does know the gradient."""
        if not _is_root(root_rank):
            return _Pending(handle, lambda _: None)
        backward = (lambda _, grad: grad) if process_set.size() == 1 else refuse
        has_flag = self._tells_root(tensor) is not None

        def finish(results: list[Any]) -> T:
            wanted = has_flag and cast(FlaggedHandle, handle).is_flagged
            return self._track(self._give(results[0], tensor), tensor, wanted, backward)

        return _Pending(handle, finish)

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
        result: T = self._wait(self._scatter(tensor, root_rank, splits, name, process_set, True))
        return result

    def scatter_async(
        self, tensor: T | None, root_rank: int, splits: Any = None, name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:  # fmt: skip
        """As `scatter`, but returns a handle for `synchronize` at once."""
        return self._issue(self._scatter(tensor, root_rank, splits, name, process_set, False))

    def _scatter(
        self, tensor: T | None, root_rank: int, splits: Any, name: str | None,
        process_set: ProcessSet, blocking: bool,
    ) -> _Pending:  # fmt: skip
        def backward(calculus: Calculus, grad: Any) -> Any:
            whole = self.gather(grad, root_rank, name and f"{name}.gradient", process_set)
            return None if whole is None else calculus.pad_rows(whole, heard[0].spec.shape[0])

        def finish(results: list[Any]) -> T:
            result = self._give(results[0], None)
            return self._track(result, tensor, heard[0].wants_gradient, backward)

        own = self._take(tensor if _is_root(root_rank) else None)
        arguments = root_rank, splits, name, process_set, blocking, self._wants_gradient(tensor)
        handle, heard = directed.scatter(self._place(), own, *arguments)
        return _Pending(handle, finish)


def _is_root(root_rank: Any) -> bool:
    return bool(root_rank == job.current().place.rank)
