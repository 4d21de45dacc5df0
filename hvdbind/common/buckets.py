"""Dealing parameters into the groups that are reduced as one op each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable, TypeVar

T = TypeVar("T")

BUCKET_BYTES = 4 << 20


def natural_order(name: str) -> tuple[str, str]:
    """Puts layer 10 after layer 9, so that a bucket's gradients come at about the same time."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name


def deal(parameters: Sequence[T], groups: Any, nbytes: Callable[[T], int]) -> list[Sequence[T]]:
    """`groups` is a number of buckets, lists of parameters, or None. The rest go by size."""
    if isinstance(groups, int):
        return [bucket for bucket in split_list(parameters, groups) if bucket]
    group_of = {id(member): n for n, group in enumerate(groups or ()) for member in group}
    chosen: dict[int | None, list[T]] = {None: []}
    for parameter in parameters:
        chosen.setdefault(group_of.get(id(parameter)), []).append(parameter)
    rest = chosen.pop(None)
    return [bucket for bucket in (*chosen.values(), *_by_size(rest, nbytes)) if bucket]


def split_list(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Runs of nearly equal length, the longer ones first."""
    each, extra = divmod(len(items), parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [items[start:end] for start, end in zip(ends, ends[1:])]


def _by_size(parameters: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    bucket: list[T] = []
    filled = 0
    for parameter in parameters:
        bucket.append(parameter)
        filled += nbytes(parameter)
        if filled >= BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
    yield bucket
