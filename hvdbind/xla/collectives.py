"""A collective as a custom call. It blocks, and the shapes of its results are fixed beforehand."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from hvdbind.common import collectives, job
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, restore_set, store_set
from hvdbind.contract.engine import Submission
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER, scattered_rows
from hvdbind.xla import ffi
from hvdbind.xla.ffi import OPERANDS, Buffer, Operand


def result_shapes(
    checked: Submission, shapes: Sequence[Sequence[Any]], rows: Sequence[Any] | None
) -> Sequence[Sequence[Any]]:
    """From those of the inputs. `rows` are the results', where the caller knows them."""
    if checked.kind in (ALLREDUCE, BROADCAST):
        return shapes
    rows = rows or [_even_rows(checked, shape[0]) for shape in shapes]
    return [(count, *shape[1:]) for count, shape in zip(rows, shapes)]


def _even_rows(checked: Submission, rows: Any) -> Any:
    """A result's rows on this rank, if every member's input has `rows`, which may be symbolic."""
    ranks = checked.members.ranks
    if checked.kind == REDUCESCATTER:
        return scattered_rows(rows, ranks.index(job.current().place.rank), len(ranks))
    return rows * len(ranks) if checked.kind == ALLGATHER else rows


def instruction(
    checked: Submission, name: str | None, process_set: ProcessSet, structure: str = ""
) -> str:
    """An op without a `name` takes its number when it runs, like an eager one."""
    return _collective(
        checked.kind, name, store_set(process_set),
        checked.op, checked.prescale, checked.postscale, checked.root, structure,
    )  # fmt: skip


@ffi.register("collective")
def _collective(
    kind: str, name: str | None, ranks: list[int] | None,
    op: int, prescale: float, postscale: float, root: int, structure: str = "",
) -> ffi.Handler:  # fmt: skip
    process_set = restore_set(ranks)
    call = Call(kind, name, process_set, op, None, prescale, postscale, root, structure=structure)

    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        arrived = collectives.run(OPERANDS, call, list(map(Operand, operands, results)))
        deliver(kind, arrived, results)

    return run


def deliver(kind: str, arrived: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    """Copies those of an op's results that are not in XLA's buffers already."""
    for source, target in zip(arrived, results) if arrived != results else ():
        if source.shape != target.shape:
            raise ValueError(
                f"This {kind} gives the shape {list(source.shape)}, but was compiled for "
                f"{list(target.shape)}. Compiled code needs the same number of rows on every rank, "
                "and the size of job that it was traced in. Pad the tensor, or call it uncompiled."
            )
        if source is not target:
            ctypes.memmove(target.address, source.address, source.view().nbytes)
