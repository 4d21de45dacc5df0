"""The rules for differentiating a collective, whatever the framework.

The exact gradient is that of the sum of all ranks' losses, so beside an optimizer that averages it
trains as one process would. Horovod's differs by a factor, to which its programs are tuned. Over N
ranks it is 1/N of the exact one for allgather and broadcast, and N times it for reducescatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NoReturn

from hvdbind.common import job
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, members_of
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    OP_NAMES,
    Average,
    Sum,
)


class Calculus:
    """What the rules need of a framework. In a graph, any number may be a tensor."""

    def apply(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A collective that is itself differentiable."""
        raise NotImplementedError

    def vector(self, counts: Sequence[Any]) -> Tensor:
        """One row of integers, shaped (1, n)."""
        raise NotImplementedError

    def offsets(self, counts: Tensor, member: Any) -> Sequence[Any]:
        """The column sums of the rows of `counts` before `member`."""
        raise NotImplementedError

    def take_rows(self, tensor: Tensor, start: Any, rows: Any) -> Tensor:
        raise NotImplementedError

    def pad_rows(self, tensor: Tensor, rows: Any) -> Tensor:
        """The tensor with zeros added at the end, up to `rows` rows."""
        raise NotImplementedError

    def zero_unless(self, condition: Any, tensor: Tensor) -> Tensor:
        """The zeros still depend on the tensor, or this rank would drop an op that peers await."""
        raise NotImplementedError

    def scale(self, tensor: Tensor, factor: Any) -> Tensor:
        return tensor * factor

    def is_root(self, root_rank: int) -> Any:
        return job.current().place.rank == root_rank

    def member(self, process_set: ProcessSet) -> Any:
        """This rank's place within the set."""
        return members_of(process_set).ranks.index(job.current().place.rank)

    def size(self, process_set: ProcessSet) -> Any:
        return len(members_of(process_set).ranks)


def backward(
    calculus: Calculus, call: Call, grads: Sequence[Tensor], rows: Sequence[Any], received: Tensor
) -> list[Tensor]:
    """The inputs' gradients. `rows` has their first dimensions; `received`, an alltoall's splits.

    The ops go by `call.name` with suffixes, or are unnamed if that is None.
    """
    process_set, exact = call.process_set, call.exact_gradient

    def apply(kind: str, tensors: Sequence[Tensor], part: str = "", **options: Any) -> list[Tensor]:
        name = call.name and f"{call.name}.gradient{part}"
        back = Call(kind, name, process_set, exact_gradient=exact, **options)
        return calculus.apply(back, tensors)

    if call.kind == ALLREDUCE:
        options = {key: getattr(call, key) for key in ("op", "average", "prescale", "postscale")}
        return apply(ALLREDUCE, grads, **options)
    if call.kind == BROADCAST:
        totals = apply(ALLREDUCE, grads, op=Sum if exact else Average)
        is_root = calculus.is_root(call.root_rank)
        return [calculus.zero_unless(is_root, total) for total in totals]
    if call.kind == ALLGATHER:
        totals = apply(ALLREDUCE, grads, op=Sum if exact else Average)
        (counts,) = apply(ALLGATHER, [calculus.vector(rows)], ".rows")
        starts = calculus.offsets(counts, calculus.member(process_set))
        return list(map(calculus.take_rows, totals, starts, rows))
    if call.kind == ALLTOALL:
        return [calculus.pad_rows(apply(ALLTOALL, grads, splits=received)[0], rows[0])]
    factor = _reducescatter_factor(calculus, call)
    return apply(ALLGATHER, [calculus.scale(grad, factor) for grad in grads])


def _reducescatter_factor(calculus: Calculus, call: Call) -> Any:
    op, factor = Average if call.op is None else call.op, call.prescale * call.postscale
    if op == Average:
        return factor / calculus.size(call.process_set) if call.exact_gradient else factor
    if op == Sum:
        return factor if call.exact_gradient else factor * calculus.size(call.process_set)
    raise NotImplementedError(f"reducescatter has no gradient for {OP_NAMES[op]}.")


def refusal(message: str) -> Callable[..., NoReturn]:
    """A backward rule for an op that has no true gradient. Only a pass that needs one fails."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
