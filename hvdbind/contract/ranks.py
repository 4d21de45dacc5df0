"""Sets of ranks as masks, which have a bit for each, and as messages name them."""

from __future__ import annotations

from collections.abc import Iterable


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
