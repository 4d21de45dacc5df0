"""The vocabulary of collectives: their kinds, reduce ops, dtypes and sets of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final, NamedTuple

ALLREDUCE: Final = "allreduce"
ALLGATHER: Final = "allgather"
ALLTOALL: Final = "alltoall"
BARRIER: Final = "barrier"
BROADCAST: Final = "broadcast"
REDUCESCATTER: Final = "reducescatter"
# Those that Horovod lacks.
GATHER: Final = "gather"
REDUCE: Final = "reduce"
SCATTER: Final = "scatter"
SEND: Final = "send"
RECV: Final = "recv"  # only in a Call: to an engine, both ends of a message are one send
SENDRECV: Final = "sendrecv"  # only in a Route: to an engine, it is two messages
# What all ranks do together, with no tensors.
JOIN: Final = "join"
CHANGE_SETS: Final = "change of process sets"

# Horovod's numbers, which programs store in their configurations.
Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5

OP_NAMES: Final = {
    Average: "Average",
    Sum: "Sum",
    Adasum: "Adasum",
    Min: "Min",
    Max: "Max",
    Product: "Product",
}

FLOATS: Final = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
INTEGERS: Final = {f"{u}int{bits}": bits // 8 for u in ("", "u") for bits in (8, 16, 32, 64)}
COMPLEX: Final = {"complex64": 8, "complex128": 16}
ITEM_BYTES: Final = {**FLOATS, **INTEGERS, **COMPLEX, "bool": 1}

# The reduce ops that make sense for each dtype. A sum of bools is `or`, their product `and`.
OPS_OF: Final = {
    **dict.fromkeys(FLOATS, (Average, Sum, Adasum, Min, Max, Product)),
    **dict.fromkeys(INTEGERS, (Average, Sum, Min, Max, Product)),
    **dict.fromkeys(COMPLEX, (Average, Sum, Product)),
    "bool": (Sum, Min, Max, Product),
}


class Reduction(NamedTuple):
    """The result is postscale * op(prescale * each input) / divisor."""

    dtype: str
    op: int
    prescale: float = 1.0
    postscale: float = 1.0
    divisor: int = 1


def scattered_rows(rows: Any, member: int, members: int) -> Any:
    """One member's share of `rows`, which may be symbolic. The lowest ranks get the extra ones."""
    return (rows + members - 1 - member) // members


def rows_of_each(rows: int, members: int) -> list[int]:
    return [scattered_rows(rows, member, members) for member in range(members)]


# Sets of ranks as masks, which have a bit for each, and as messages name them.


def mask_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


def ranks_in(mask: int) -> tuple[int, ...]:
    return tuple(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 0, 2'."""
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def name_mask(mask: int) -> str:
    return name_ranks(ranks_in(mask))
