"""The public collectives, with the signatures of horovod.torch, which has the full set.

A binding exports these methods as its functions, and writes its own where Horovod's signature for
that framework differs.

A trailing underscore writes the result into the input. An `_async` form returns a handle for
`poll` and `synchronize`. A `grouped_` form treats several tensors as one op. As in Horovod, torch's
autograd sees neither the async forms nor those in place.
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
from hvdbind.common.handles import issue, issue_mapped, issue_single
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

    def _reduce(self, call: Call, tensors: Sequence[T], compression: Any) -> list[T]:
        if compression is NoneCompressor:
            return self._apply(call, tensors)
        return compressed(compression, partial(self._apply, call), tensors)

    def _overwrite(self, call: Call, tensors: Sequence[T]) -> list[T]:
        return run(self._framework, call, tensors, in_place=True)

    def _start(self, call: Call, tensors: Sequence[T], in_place: bool = False) -> Handle:
        return start(self._framework, call, tensors, in_place)

    def _place_counts(self, received: T, splits: Any) -> T:
        """The counts that an alltoall returns. A binding may move them to where `splits` is."""
        return received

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
        """Returns a new tensor that combines the ranks' tensors element by element.

        `op` is Average, which is the default, Sum, Min, Max, Product or Adasum. `average` is an
        older way to choose between the first two. The inputs are multiplied by `prescale_factor`
        and the result by `postscale_factor`. `compression` shrinks the tensor while it travels.
        Every member of `process_set` must make the call. Ops pair up by `name`, and unnamed ones by
        their order.

        In torch the gradient is an allreduce with the same `op`, as in Horovod. That is the true
        one only for Average and Sum, so detach the input of any other.

        Raises ValueError or TypeError for a bad argument, and HorovodInternalError if the ranks'
        arguments differ or a member has left the job.
        """
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return self._reduce(call, [tensor], compression)[0]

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
        """As `allreduce`, but writes the result into `tensor` and returns that."""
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
        """As `allreduce`, but returns a handle at once.

        `synchronize` gives the result, and raises the op's errors.
        """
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
        """As `allreduce_`, but returns a handle at once.

        Leave `tensor` alone until `synchronize`.
        """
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
        """As `allreduce`, but takes a list of `tensors` as one op and returns a list."""
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return self._reduce(call, tensors, compression)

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
        """As `grouped_allreduce`, but writes the results into `tensors` and returns those."""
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
        """As `grouped_allreduce`, but returns a handle at once.

        `synchronize` gives a tuple, and raises the op's errors.
        """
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
        """As `grouped_allreduce_`, but returns a handle at once, for `synchronize`."""
        call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
        return issue(self._start(call, tensors, in_place=True))

    def allgather(
        self,
        tensor: T,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        exact_gradient: bool = False,
    ) -> T:
        """Returns the ranks' tensors joined along the first dimension, in order of rank.

        That dimension may differ between ranks. `name`, `process_set` and the errors are those of
        `allreduce`, and a scalar is a ValueError.

        Over N ranks, torch passes back 1/N of the true gradient, as Horovod does, unless
        `exact_gradient` is given. That has no effect in JAX, whose gradient is always the true one,
        or in NumPy, which has none.
        """
        call = Call(ALLGATHER, name, process_set, exact_gradient=exact_gradient)
        return self._apply(call, [tensor])[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """As `allgather`, but returns a handle at once.

        `synchronize` gives the result, and raises the op's errors.
        """
        return issue_single(self._start(Call(ALLGATHER, name, process_set), [tensor]))

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        exact_gradient: bool = False,
    ) -> tuple[T, ...]:
        """As `allgather`, but takes a list of `tensors` as one op and returns a tuple."""
        call = Call(ALLGATHER, name, process_set, exact_gradient=exact_gradient)
        return tuple(self._apply(call, tensors))

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `grouped_allgather`, but returns a handle at once.

        `synchronize` gives a tuple, and raises the op's errors.
        """
        return issue(self._start(Call(ALLGATHER, name, process_set), tensors))

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        exact_gradient: bool = False,
    ) -> T:
        """Returns a new tensor with the values that `tensor` has on `root_rank`.

        That is a global rank, even within a process set. Every rank passes the same shape and
        dtype. `name`, `process_set` and the errors are those of `allreduce`.

        Over N ranks, torch passes back 1/N of the true gradient, as Horovod does, unless
        `exact_gradient` is given. Other frameworks treat that as they do in `allgather`.
        """
        call = Call(
            BROADCAST, name, process_set, root_rank=root_rank, exact_gradient=exact_gradient
        )
        return self._apply(call, [tensor])[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """As `broadcast`, but writes the result into `tensor` and returns that."""
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return self._overwrite(call, [tensor])[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `broadcast`, but returns a handle at once.

        `synchronize` gives the result, and raises the op's errors.
        """
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return issue_single(self._start(call, [tensor]))

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `broadcast_`, but returns a handle at once.

        Leave `tensor` alone until `synchronize`.
        """
        call = Call(BROADCAST, name, process_set, root_rank=root_rank)
        return issue_single(self._start(call, [tensor], in_place=True))

    def alltoall(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Sends `splits[i]` rows of `tensor` to member i, and returns the rows that arrive here.

        Given `splits`, it returns a pair: the rows, and how many came from each member. Without it
        every member gets an equal part. `name`, `process_set` and the errors are those of
        `allreduce`, and splits that do not fit the rows are a ValueError.
        """
        output, received = self._apply(Call(ALLTOALL, name, process_set, splits=splits), [tensor])
        return output if splits is None else (output, self._place_counts(received, splits))

    def alltoall_async(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """As `alltoall`, but returns a handle at once.

        `synchronize` gives the rows and their counts, and raises the op's errors.
        """
        handle = self._start(Call(ALLTOALL, name, process_set, splits=splits), [tensor])
        return issue_mapped(handle, lambda rows, counts: [rows, self._place_counts(counts, splits)])

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        exact_gradient: bool = False,
    ) -> T:
        """Reduces like `allreduce`, and returns only this rank's share of the rows.

        The lowest ranks get any extra rows. The arguments and errors are those of `allreduce`,
        except that `op` cannot be Adasum and a scalar is a ValueError.

        Over N ranks, torch passes back N times the true gradient, as Horovod does, unless
        `exact_gradient` is given. Other frameworks treat that as they do in `allgather`.
        """
        scales = prescale_factor, postscale_factor
        call = Call(
            REDUCESCATTER, name, process_set, op, None, *scales, exact_gradient=exact_gradient
        )
        return self._reduce(call, [tensor], compression)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """As `reducescatter`, but returns a handle at once.

        `synchronize` gives the result, and raises the op's errors.
        """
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
        *,
        exact_gradient: bool = False,
    ) -> list[T]:
        """As `reducescatter`, but takes a list of `tensors` as one op and returns a list."""
        scales = prescale_factor, postscale_factor
        call = Call(
            REDUCESCATTER, name, process_set, op, None, *scales, exact_gradient=exact_gradient
        )
        return self._reduce(call, tensors, compression)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """As `grouped_reducescatter`, but returns a handle at once.

        `synchronize` gives a tuple, and raises the op's errors.
        """
        call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
        return issue(self._start(call, tensors))

    def barrier(self, process_set: ProcessSet = global_process_set) -> None:
        """Returns once every member of `process_set` has called it.

        It does not wait for pending ops. Raises HorovodInternalError if a member has left the job.
        """
        self._apply(Call(BARRIER, None, process_set), [])

    def broadcast_object(
        self,
        obj: Any,
        root_rank: int = 0,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Returns the `obj` of the global rank `root_rank` on every rank.

        `name`, `process_set` and the errors are those of `broadcast`. If the object cannot be
        pickled, the root raises that error and the others HorovodInternalError.
        """
        return objects.broadcast_object(self._framework, obj, root_rank, name, process_set)

    def allgather_object(
        self, obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> list[Any]:
        """Returns a list of every rank's `obj`, in order of rank.

        The other arguments and the errors are those of `broadcast_object`.
        """
        return objects.allgather_object(self._framework, obj, name, process_set)

    @contextmanager
    def local_rank_zero_first(self) -> Iterator[None]:
        """One rank on each host runs the block, and the others run it once that has ended well.

        Every rank must enter it. If the first raises, the others raise HorovodInternalError.
        """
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
