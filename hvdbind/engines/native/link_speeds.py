"""Measures the links between hosts for `--report`, before the job's first op.

The job's own transfers cannot tell: each of them goes at the speed of its slowest link. So the
first rank of each host sends to that of the host after it, and then to that of the host before.
No host sends and receives at once, since its acknowledgements would queue behind its data.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.transports.carrier import POLL_SECONDS, Library, LibraryError, Part

PROBE_BYTES = 2 << 20
PROBES = 4  # of which the fastest counts


def measure_links(
    library: Library, hosts: Sequence[str], rank: int, check: Callable[[], None]
) -> dict[int, float]:
    """Returns the bytes a second to each rank that this one has sent to.

    `hosts` has each rank's. `check` raises if a wait is in vain.
    """
    heads = sorted({host: index for index, host in reversed(list(enumerate(hosts)))}.values())
    if rank not in heads or len(heads) < 2:
        return {}
    data, token = memoryview(bytearray(PROBE_BYTES)), memoryview(bytearray(1))

    def exchange(sends: list[Part], receives: list[Part]) -> None:
        try:
            library.start(sends, receives)
            while not library.finish(POLL_SECONDS):
                check()
        except LibraryError as error:
            raise HorovodInternalError(f"init() has lost a rank: {error}") from None

    def time_sending(peer: int) -> float:
        began = time.monotonic()
        exchange([(peer, data)], [(peer, token)])
        return time.monotonic() - began

    speeds = {}
    for sender, receiver in _pairs(heads):
        if rank == sender:
            exchange([], [(receiver, token)])  # which says that it is ready
            speeds[receiver] = PROBE_BYTES / min(time_sending(receiver) for _ in range(PROBES))
        elif rank == receiver:
            exchange([(sender, token)], [])
            for _ in range(PROBES):
                exchange([], [(sender, data)])
                exchange([(sender, token)], [])
    return speeds


def _pairs(heads: list[int]) -> list[tuple[int, int]]:
    """Every other pair of neighbours comes first, so that half of all pairs can go at once."""
    neighbours = list(zip(heads, [*heads[1:], heads[0]]))
    forward = neighbours[::2] + neighbours[1::2]
    return list(dict.fromkeys([*forward, *((b, a) for a, b in forward)]))
