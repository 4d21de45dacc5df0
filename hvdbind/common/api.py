"""The public collectives, with the signatures of horovod.torch, which has the full set.

A binding exports these methods as its functions, and writes its own where Horovod's signature for
that framework differs.

A trailing underscore writes the result into the input. An `_async` form returns a handle for
`poll` and `synchronize`. A `grouped_` form treats several tensors as one op.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from hvdbind.common import objects
from hvdbind.common.basics import local_rank
from hvdbind.common.collectives import Call, run, start
from hvdbind.common.compression import NoneCompressor, compressed
from hvdbind.common.handles import issue, issue_single
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    REDUCESCATTER,
    Average,
)

T = TypeVar("T")


class Collectives(Generic[T]):
    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def _apply(self, call: Call, tensors: Sequence[T]) -> list[T]:
        """A blocking op that returns new tensors. A binding may make it differentiable."""
        return run(self._framework, call, tensors)

    def _overwrite(self, call: Call, tensors: Sequence[T]) -> list[T]:
        return run(self._framework, call, tensors, in_place=True)

    def _start(self, call: Call, tensors: Sequence[T], in_place: bool = False) -> Handle:
        return start(self._framework, call, tensors, in_place)

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Combines the ranks' tensors element by element with `op`, which defaults to Average."""
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return compressed(compression, partial(self._apply, call), [tensor])[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return self._overwrite(call, [tensor])[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return issue_single(self._start(call, [tensor]))

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return issue_single(self._start(call, [tensor], in_place=True))

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return compressed(compression, partial(self._apply, call), tensors)

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return tuple(self._overwrite(call, tensors))

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return issue(self._start(call, tensors))

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return issue(self._start(call, tensors, in_place=True))

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenates the ranks' tensors along the first dimension, which may differ."""
        return self._apply(Call(ALLGATHER, name, process_set), [tensor])[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        return issue_single(self._start(Call(ALLGATHER, name, process_set), [tensor]))

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        return tuple(self._apply(Call(ALLGATHER, name, process_set), tensors))

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return issue(self._start(Call(ALLGATHER, name, process_set), tensors))

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Gives every rank the tensor of `root_rank`, a global rank even within a process set."""
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return self._apply(call, [tensor])[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return self._overwrite(call, [tensor])[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return issue_single(self._start(call, [tensor]))

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return issue_single(self._start(call, [tensor], in_place=True))

    def alltoall(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Sends `splits[i]` rows to member i. Given `splits`, also returns the counts received."""
        output, received = self._apply(Call(ALLTOALL, name, process_set, splits=splits), [tensor])
        return output if splits is None else (output, received)

    def alltoall_async(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """`synchronize` returns the output and the counts received."""
        return issue(self._start(Call(ALLTOALL, name, process_set, splits=splits), [tensor]))

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduces, and gives each rank its share of the rows. The lowest ranks get any extra."""
        call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
        return compressed(compression, partial(self._apply, call), [tensor])[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
        return issue_single(self._start(call, [tensor]))

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
        return compressed(compression, partial(self._apply, call), tensors)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
        return issue(self._start(call, tensors))

    def barrier(self, process_set: ProcessSet = global_process_set) -> None:
        """Returns once every member has called it. It does not wait for pending ops."""
        run(self._framework, Call(BARRIER, None, process_set), ())

    def broadcast_object(
        self,
        obj: Any,
        root_rank: int = 0,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Returns the root's object, which must be picklable, on every rank."""
        return objects.broadcast_object(self._framework, obj, root_rank, name, process_set)

    def allgather_object(
        self, obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> list[Any]:
        """Returns every rank's object, in order of rank."""
        return objects.allgather_object(self._framework, obj, name, process_set)

    @contextmanager
    def local_rank_zero_first(self) -> Iterator[None]:
        """One rank on each host runs the block, and the others run it once that has ended well."""
        if local_rank() != 0:
            self._share_outcome(None)
            yield
            return
        try:
            yield
        except BaseException as error:
            with suppress(HorovodInternalError):  # this rank's own error says more
                self._share_outcome(f"{type(error).__name__}: {error}")
            raise
        self._share_outcome(None)

    def _share_outcome(self, error: str | None) -> None:
        for rank, text in enumerate(self.allgather_object(error, "local_rank_zero_first")):
            if text is not None:
                raise HorovodInternalError(f"local_rank_zero_first failed on rank {rank}: {text}")
