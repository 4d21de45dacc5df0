"""The table of transports. Each is imported only when a job uses it."""

from __future__ import annotations

from collections.abc import Sequence

from hvdbind.contract.engine import Place
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.launch import Launch
from hvdbind.contract.transport import Transport


def connect(name: str, launch: Launch, ranks: Sequence[int] | None) -> tuple[Transport, Place]:
    """Connects the launched processes, or just those in `ranks`, numbered in that order."""
    if name not in ("auto", "shm"):
        raise HorovodInternalError(
            f"This release has no {name} transport. Use the shm engine on one host, "
            "and the horovod engine across hosts."
        )
    from hvdbind.transports import shm

    return shm.connect(launch, ranks)
