"""What ranks tell each other. Plain tuples, which `marshal` packs in about a microsecond."""

from __future__ import annotations

import marshal
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Union

JOIN = "join"
CHANGE_SETS = "change of process sets"
UNNAMED = ""

Key = tuple[int, str, str]
"""What ops are matched by: the members as a bit mask, a scope and a name.

The scope is the kind of collective. Unnamed ops share the scope UNNAMED, so that ranks which call
different collectives meet and are told so.
"""

Signature = tuple[Any, ...]
"""What the ranks must agree on: a value for each of SIGNATURE_FIELDS, then the tensors' specs."""

SIGNATURE_FIELDS = ("collective", "reduce op", "prescale_factor", "postscale_factor", "root rank")
ANY_ROWS = -1  # stands for the first dimension where that may differ

Arrival = tuple[Key, Union[Signature, str], tuple[int, ...], Union[bytes, str, None]]
"""A rank has submitted an op: its key, signature, row counts and, if small, its data.

An op on a GPU gives the name of its card in place of data. Text in place of the signature says why
the rank could not submit it.
"""

Note = tuple[Any, ...]
"""Any other news. It begins with one of these words, and goes on as described beside it."""

DEPARTED = "departed"  # a rank, and how it went
WAITING = "waiting"  # where the sender's program is, and the key that blocks all of it, or None
TIMES = "times"  # the sender's seconds in each activity

SHUT_DOWN = "has shut down or exited"
DIED = "has died or dropped out"

Event = Union[Arrival, Note]


def pack(value: Any) -> bytes:
    """Version 2 skips the search for repeats, so a value's bytes are the same wherever it is."""
    return marshal.dumps(value, 2)


def split_at_name(arrival: Arrival) -> tuple[bytes, bytes]:
    """A message of that arrival alone: what precedes its name, and what follows up to its data."""
    (members, scope, _), signature, rows, payload = arrival
    mark = "the name"
    head, _, tail = pack([((members, scope, mark), signature, rows, payload)]).partition(pack(mark))
    return head, tail[: len(tail) - len(payload or "")]


@lru_cache(maxsize=1024)
def mask_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


@lru_cache(maxsize=1024)
def ranks_in(mask: int) -> tuple[int, ...]:
    return tuple(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


def title(key: Key, signature: Signature | str) -> str:
    """The op as a message names it."""
    _, scope, name = key
    kind = scope or ("op" if isinstance(signature, str) else signature[0])
    return f"{kind} {name!r}" if name else kind


def lost_in_transfer(title: str, rank: int) -> str:
    return f"{title} needs rank {rank}, which {DIED}."
