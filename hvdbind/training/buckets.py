"""Partitions parameters into the buckets that are reduced as one op each, and names those ops."""

from __future__ import annotations

import gc
import hashlib
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, Callable, TypeVar

from hvdbind.common import job

T = TypeVar("T")

BUCKET_BYTES = 8 << 20
# Those of the first layers come last, when little computation is left to hide their transfer.
LAST_BUCKETS_BYTES = (4 << 20, 4 << 20)
GPU_BUCKET_BYTES = 25 << 20
FIRST_GPU_BUCKET_BYTES = 1 << 20  # small, so that the links are soon at work


def natural_order(name: str) -> tuple[str, str]:
    """Puts layer 10 after layer 9, so that a bucket's gradients come at about the same time."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name


def partition(
    parameters: Sequence[T],
    groups: Any,
    nbytes: Callable[[T], int],
    is_on_gpu: Callable[[T], bool] = lambda _: False,
) -> list[Sequence[T]]:
    """`groups` is a number of buckets, lists of parameters, or None. The rest go by size."""
    if isinstance(groups, int):
        return [bucket for bucket in split_list(parameters, groups) if bucket]
    group_of = {id(member): n for n, group in enumerate(groups or ()) for member in group}
    chosen: dict[int | None, list[T]] = {None: []}
    for parameter in parameters:
        chosen.setdefault(group_of.get(id(parameter)), []).append(parameter)
    rest = chosen.pop(None)
    on_host = [parameter for parameter in rest if not is_on_gpu(parameter)]
    on_gpus = list(filter(is_on_gpu, reversed(rest)))  # the last layers' gradients come first
    return [
        *chosen.values(),
        *by_size(on_host, nbytes, chain(LAST_BUCKETS_BYTES, repeat(BUCKET_BYTES))),
        *by_size(on_gpus, nbytes, chain([FIRST_GPU_BUCKET_BYTES], repeat(GPU_BUCKET_BYTES))),
    ]


def reduce_in_buckets(
    reduce: Callable[[int, list[T]], list[T]],
    grads: Sequence[T | None],
    variables: Sequence[Any],
    groups: Any,
) -> list[T | None]:
    """`reduce` gets each bucket's number and gradients. Without `groups` there is one bucket.

    It goes by position, since a variable may be listed twice, with different gradients.
    """
    waiting: dict[int, deque[int]] = defaultdict(deque)  # the positions of each variable
    present = [position for position, grad in enumerate(grads) if grad is not None]
    for position in present:
        waiting[id(variables[position])].append(position)
    results: list[Any] = list(grads)
    for number, bucket in enumerate(
        partition([variables[p] for p in present], groups, lambda _: 0)
    ):
        positions = [waiting[id(variable)].popleft() for variable in bucket]
        for position, result in zip(positions, reduce(number, [results[p] for p in positions])):
            results[position] = result
    return results


def split_list(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Runs of nearly equal length, the longer ones first."""
    each, extra = divmod(len(items), parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [items[start:end] for start, end in zip(ends, ends[1:])]


def by_size(
    items: Iterable[T], nbytes: Callable[[T], int], limits: Iterator[int]
) -> Iterator[list[T]]:
    """Each run ends with the item that fills it to the next of the limits."""
    run: list[T] = []
    room = next(limits)
    for item in items:
        run.append(item)
        room -= nbytes(item)
        if room <= 0:
            yield run
            run, room = [], next(limits)
    if run:
        yield run


# Names for their ops.


def digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:8]


class NamePrefix:
    """Sets one optimizer's op names apart, alike on all ranks and without communicating.

    It is a digest of what is being trained. Only equal digests are numbered, and one that was
    dropped unused gives its number back, so a rank may build an optimizer that its peers do not.
    Numbering starts afresh at each `join()`, which a rank may reach without having taken a step.
    """

    def __init__(self, description: object) -> None:
        stem = digest((job.current().epoch, description))
        claims: list[Any] = job.current().name_claims.setdefault(stem, [])
        if claims and claims[-1] is not None:
            gc.collect()  # so that "dropped" does not depend on when each rank last collected
        while claims and claims[-1] is not None and claims[-1]() is None:
            claims.pop()
        self._claims, self._number = claims, len(claims)
        self._text = f"{stem}-{self._number}" if self._number else stem
        claims.append(weakref.ref(self))

    @property
    def is_used(self) -> bool:
        return self._claims[self._number] is None

    def use(self) -> str:
        self._claims[self._number] = None  # taken for good
        return self._text
