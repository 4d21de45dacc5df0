"""What a library must do to carry a job's data."""

from __future__ import annotations

from typing import Protocol

Part = tuple[int, int, int]
"""A peer's rank, and the address and length of some bytes."""


class WireBroken(Exception):
    """The library has failed, in its own words."""


class Wire(Protocol):
    name: str

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        """Begins the one exchange under way. Parts between two ranks pair up in order."""

    def finish(self, timeout: float) -> bool:
        """Whether the exchange has ended."""

    def close(self) -> None:
        """Abandons any exchange."""
