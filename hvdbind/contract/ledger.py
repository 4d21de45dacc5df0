"""The order in which the ranks of an hvdrun job ended.

A rank that fails leaves the job at once but may take a while to exit, so the ranks that it brings
down can exit before it. The ledger lets the launcher tell cause from effect, and lets ranks that
are waiting to meet learn that a peer will never come. It lasts as long as the job.
"""

from __future__ import annotations

from pathlib import Path

LEFT = "left"
EXITED = "exited"


class Ledger:
    def __init__(self, folder: str) -> None:
        self._path = Path(folder, "ledger")

    def create(self) -> None:
        self._path.touch()

    def record(self, rank: int, event: str) -> None:
        with self._path.open("a") as file:
            file.write(f"{rank} {event}\n")

    def exited(self) -> set[int]:
        return {rank for rank, event in self._entries() if event == EXITED}

    def order_of_ending(self) -> list[int]:
        """Ranks by the last time they left the job or, if they never did, by their exit."""
        ended: dict[int, int] = {}
        for line, (rank, event) in enumerate(self._entries()):
            if event == LEFT or rank not in ended:
                ended[rank] = line
        return sorted(ended, key=ended.__getitem__)

    def _entries(self) -> list[tuple[int, str]]:
        whole_lines = self._path.read_text().split("\n")[:-1]
        return [(int(rank), event) for rank, event in map(str.split, whole_lines)]
