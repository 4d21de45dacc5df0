"""Finds the newest whole commit in the folders of all ranks, and gives each rank its parts."""

from __future__ import annotations

import logging
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

from hvdbind.common import job, objects
from hvdbind.common.host_arrays import own_adapter
from hvdbind.common.process_sets import global_process_set
from hvdbind.common.state_folder import Damaged, Listing, Manifest, StateFolder, StateFolderError

T = TypeVar("T")
Contents = dict[str, bytes]

_OR_ELSEWHERE = "Give this job another folder"

_log = logging.getLogger("hvdbind")


def from_rank(root: int, value: T) -> T:
    found: T = objects.broadcast_object(own_adapter(), value, root, "state", global_process_set)
    return found


def from_all(value: T) -> list[T]:
    return objects.allgather_object(own_adapter(), value, "state", global_process_set)


def on_all(action: Callable[[], T]) -> list[T]:
    """Each rank's result. If a folder is unfit on one host, every rank says so."""
    result: Any
    try:
        result = action()
    except (StateFolderError, OSError) as error:
        cause = f"The state's folder is unusable: {error}." if isinstance(error, OSError) else error
        where = f" That is on {socket.gethostname()}." * (job.current().place.cross_size > 1)
        result = StateFolderError(f"{cause}{where}")
    results = from_all(result)
    if problem := next((each for each in results if isinstance(each, StateFolderError)), None):
        raise problem
    return results


class Gathering(Protocol):
    """A rank's shards, as they come together from the local parts of one commit."""

    def add(self, files: Mapping[str, bytes]) -> None: ...

    def finish(self) -> None:
        """Makes them the last commit."""


class Found(NamedTuple):
    manifest: Manifest
    shared: Contents
    local: Contents | None
    shards: Gathering | None


class Search:
    """All ranks make one, and call the same methods."""

    def __init__(
        self, folder: StateFolder, is_first: bool, gather: Callable[[], Gathering] | None
    ) -> None:
        """Only the first of the ranks that share a folder reads what they all need."""
        self._folder, self._place, self._gather = folder, job.current().place, gather
        listings = on_all(folder.survey if is_first else lambda: Listing("", [], {}))
        self._programs = {listing.program for listing in listings} - {""}
        self._parts = [(r, each) for r, found in enumerate(listings) for each in found.manifests]
        self._damage = [item for listing in listings for item in listing.damage.items()]
        numbers = [*(each.commit for _, each in self._parts), *dict(self._damage)]
        self.highest_number = max(numbers, default=0)

    def check(self, program: str, outline: Mapping[str, str]) -> None:
        """Raises for the state of another program or another model."""
        path = self._folder.path
        if others := sorted(self._programs - {program}):
            raise StateFolderError(
                f"{path} holds the state of {others[0]!a}, and this is {program!a}. "
                f"{_OR_ELSEWHERE}. If the program has only been renamed, delete {path / 'program'}."
            )
        for _, manifest in self._parts:
            if manifest.rank is None:
                self._compare(manifest, outline)

    def _compare(self, manifest: Manifest, outline: Mapping[str, str]) -> None:
        for name in {**manifest.outline, **outline}:
            there, here = (each.get(name, "missing") for each in (manifest.outline, outline))
            if there != here:
                raise StateFolderError(
                    f"{self._folder.path} holds the state of another model: {name!a} is {there} "
                    f"there, and {here} here. {_OR_ELSEWHERE}, or build the state as it was."
                )

    def newest(self, local_outline: Mapping[str, str]) -> Found | None:
        """None if there is nothing to resume from. Raises if there should have been."""
        shared = {(m.commit, m.run): m for _, m in reversed(self._parts) if m.rank is None}
        for _, manifest in sorted(shared.items(), reverse=True):
            if found := self._load(manifest, local_outline):
                for text in self._damage_after(manifest.commit):
                    self._say(f"{text}, so the job goes back to the commit before.")
                return found
        causes = self._damage_after(0)
        if causes or any(manifest.last_whole for _, manifest in self._parts):
            raise StateFolderError(
                f"No commit in {self._folder.path} is whole: "
                f"{causes[0] if causes else 'the parts of some ranks are on none of these hosts'}. "
                "Bring back the missing files or hosts, or empty the folder to start again."
            )
        return None

    def _damage_after(self, commit: int) -> Sequence[str]:
        return sorted({text for number, text in self._damage if number > commit})

    def _say(self, text: str) -> None:
        if not self._place.rank:
            _log.warning("hvdbind: %s", text)

    def _load(self, manifest: Manifest, local_outline: Mapping[str, str]) -> Found | None:
        is_by_rank = manifest.has_local_parts and bool(local_outline or not self._gather)
        if is_by_rank and manifest.size != self._place.size:
            raise StateFolderError(
                f"The state in {self._folder.path} has a local part for each of {manifest.size} "
                f"ranks, so it cannot go on with {self._place.size}. Start {manifest.size} ranks."
            )
        writers = range(manifest.size if manifest.has_local_parts else 0)
        if not all(self._copies(manifest, rank) for rank in writers):
            self._say(f"commit {manifest.commit} lacks the parts of some ranks, so it is not used.")
            return None
        local = self._own_part(manifest, local_outline) if is_by_rank else None
        if is_by_rank and local is None:
            return None
        shards = self._gather() if self._gather else None
        if shards:
            for rank in writers:  # one at a time, as all of them may not fit
                if (part := self._fetch(manifest, rank)) is None:
                    return None
                shards.add(part)
        shared = self._fetch(manifest, None)
        return None if shared is None else Found(manifest, shared, local, shards)

    def _own_part(self, manifest: Manifest, local_outline: Mapping[str, str]) -> Contents | None:
        (_, own), *_ = self._copies(manifest, self._place.rank)
        on_all(partial(self._compare, own, local_outline))
        local: Contents = {}
        for rank, obstacle in enumerate(on_all(partial(self._read, own, local))):
            if obstacle:  # such as that it was written on another host
                if (fetched := self._fetch(manifest, rank)) is None:
                    return None
                local = fetched if rank == self._place.rank else local
        return local

    def _copies(self, commit: Manifest, rank: int | None) -> list[tuple[int, Manifest]]:
        """Of one part, each with the rank that has found it."""
        wanted = commit.commit, commit.run, rank
        return [(holder, m) for holder, m in self._parts if (m.commit, m.run, m.rank) == wanted]

    def _read(self, part: Manifest, into: Contents) -> str:
        """Returns what is wrong with this rank's copy, if anything is."""
        try:
            into.update(self._folder.read(part))
        except Damaged as damage:
            return str(damage)
        return ""

    def _fetch(self, commit: Manifest, rank: int | None) -> Contents | None:
        """The first sound copy of a part, on every rank."""
        for holder, part in self._copies(commit, rank):
            contents: Contents = {}
            read = partial(self._read, part, contents) if holder == self._place.rank else str
            if not (damage := on_all(read)[holder]):
                return from_rank(holder, contents)
            self._damage.append((commit.commit, damage))
        return None
