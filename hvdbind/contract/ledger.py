"""What the ranks of an hvdrun job and their launcher tell each other, through two files.

Ranks append entries to the ledger, and the launcher keeps one notice up to date. Each host has its
own copy of both, in a private folder that lasts as long as the job.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hvdbind.contract.launch import Launch

# A rank that fails leaves the job at once but may take a while to exit, so the ranks that it brings
# down can exit before it. Each says how many it saw go first, which tells cause from effect.
LEFT = "left"
JOINED = "joined"
# In an elastic job:
SEEKS_PLACE = "seeks place"  # in a generation after the one that it gives
HOLDS_STATE = "holds state"


class Notice(NamedTuple):
    """Processes are known by their worker numbers, which are their ranks unless it is elastic."""

    members: list[int]  # in order of rank
    exited: list[int]  # or, in an elastic job, have left this generation
    generation: int = 0
    places: Sequence[Mapping[str, str]] = ()  # each member's variables in this generation
    outdated: bool = False  # the members should leave it at their next commit
    dismissed: Sequence[int] = ()

    def exited_ranks(self) -> set[int]:
        return {rank for rank, worker in enumerate(self.members) if worker in self.exited}


def tell_launcher(launch: Launch, event: str, detail: Any) -> None:
    if launch.folder:
        with suppress(OSError), Path(launch.folder, "ledger").open("a") as file:  # it may be gone
            file.write(json.dumps([launch.process, event, detail]) + "\n")


def read_notice(folder: str) -> Notice:
    return Notice(*json.loads(Path(folder, "notice").read_text()))
