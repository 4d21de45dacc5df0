"""What all ranks of a job must have in common. They compare it before they rely on it."""

from __future__ import annotations

from collections.abc import Mapping

import hvdbind
from hvdbind.bootstrap import settings
from hvdbind.contract.errors import HorovodInternalError, name_ranks

# Each term has the name that a message gives it. Ranks of different versions must be able to read
# each other's terms, so these are plain text and VERSION never changes.
Terms = Mapping[str, str]

VERSION = "the version of hvdbind"
UNSTATED: Terms = {VERSION: "0.1.0 or older"}  # whose ranks state no terms


def own_terms(carrier: str) -> Terms:
    """`carrier` is what will move this rank's data: shm, gloo or mpi."""
    return {
        VERSION: hvdbind.__version__,
        f"the transport that {settings.ENGINE} and {settings.HIERARCHICAL} choose": carrier,
        settings.ELASTIC: str(int(settings.is_elastic())),
    }


def check_terms(by_rank: Mapping[int, Terms]) -> None:
    """Raises for the first term on which the ranks differ."""
    for name in dict.fromkeys([VERSION, *(name for terms in by_rank.values() for name in terms)]):
        holders: dict[str, list[int]] = {}
        for rank, terms in sorted(by_rank.items()):
            holders.setdefault(terms.get(name, "none"), []).append(rank)
        if len(holders) > 1:
            found = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            raise HorovodInternalError(
                f"The ranks differ in {name}: {found}. Make it the same on all of them."
            )
