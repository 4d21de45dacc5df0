"""The rule of `shard_state`: which rank owns which elements of the parameters.

This is the first stage of ZeRO (Rajbhandari and others, arXiv 1910.02054). Only an element's owner
keeps the optimizer's state for it and steps it, and then all ranks gather the new weights. Each
bucket is divided by itself, so that its ops load all links alike.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from hvdbind.common.process_sets import global_process_set, host_process_set
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import rows_of_each
from hvdbind.training.powersgd import PowerSGD
from hvdbind.training.replicas import AddUp, are_equal, spread
from hvdbind.training.rules import GradientRule


class Span(NamedTuple):
    """Some elements of a parameter, counted in its logical order."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def within(self, other: Span) -> Span:
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Span(start, stop) if start < stop else NOTHING


NOTHING = Span(0, 0)


@lru_cache(maxsize=1024)
def even_spans(lengths: tuple[int, ...], rank: int, size: int) -> list[Span]:
    """A rank's share of parameters that lie end to end, as a reducescatter divides them."""
    shares = rows_of_each(sum(lengths), size)
    first = sum(shares[:rank])
    return [
        Span(first - offset, first + shares[rank] - offset).within(Span(0, length))
        for offset, length in zip(accumulate(lengths, initial=0), lengths)
    ]


def whole_owners(lengths: Sequence[int], loads: list[int]) -> list[int]:
    """For parameters that cannot be cut. `loads` has each rank's elements so far, and grows."""
    owners = [0] * len(lengths)
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        owners[position] = owner = loads.index(min(loads))
        loads[owner] += lengths[position]
    return owners


def check_rule(rule: GradientRule) -> None:
    if rule.combines_steps:
        raise ValueError(
            "shard_state cannot be combined with Adasum, under which every rank steps all "
            "parameters by itself. Use op=Average."
        )
    if isinstance(rule.compression, PowerSGD):
        raise ValueError(
            "shard_state cannot be combined with Compression.powersgd: the new weights would "
            "still cross the link whole, and every rank would keep errors for all of them."
        )
    if rule.process_set is host_process_set:
        raise ValueError(
            "shard_state cannot be combined with sync_hosts_every, since it gathers the weights "
            "from all hosts in every step. Use one of them."
        )
    if rule.process_set is not global_process_set:
        raise ValueError(
            "shard_state divides the state among all ranks, so it takes no process_set. To train "
            "on some of the launched ranks, give those to hvd.init(comm)."
        )


def check_same_origin(origin: str, add_up: AddUp, size: int) -> None:
    """Collective. Shares that were cut from different states would never show it otherwise."""
    if not are_equal(add_up(spread([zlib.crc32(origin.encode())])), size):
        raise HorovodInternalError(
            "With shard_state, the ranks have begun from different states of the optimizer. This "
            f"one has {origin}. Load a checkpoint on every rank, or call broadcast_optimizer_state "
            "after one has loaded it."
        )


def check_all_present(present: int, size: int) -> None:
    if present < size:
        raise HorovodInternalError(
            f"shard_state cannot be combined with join(): {size - present} of {size} ranks have "
            "joined, and no other has the state of their parameters. Give every rank the same "
            "number of batches, as DistributedSampler and ElasticSampler do by default."
        )
