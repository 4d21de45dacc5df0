"""The folder that holds a state's commits on disk. docs/elastic.md describes the format.

Each part of a commit is a folder that takes its name only once it is whole and synced. So whatever
has such a name and does not match its checksums was damaged afterwards.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from bisect import bisect_left
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

FORMAT = 1
LOCK_SECONDS = 3.0  # for the ranks of a job that was just killed to end

Files = Mapping[str, Callable[[Any], object]]
"""By name, what writes each file to the object that it is given. Another thread may call it."""

_MANIFEST, _PROGRAM, _LOCK = "manifest.json", "program", "lock"
_UNFINISHED = ".unfinished-"
_PART = re.compile(r"commit-(\d+)(?:\.rank-(\d+))?", re.ASCII)
# The lock file has a range for each run, and in that a byte for each rank of each generation.
_RANKS, _GENERATIONS = 1 << 20, 1 << 10
_BYTES_OF_A_RUN = _RANKS * _GENERATIONS


class StateFolderError(RuntimeError):
    """The job must not use that folder. Nothing in it has been changed."""


class Damaged(Exception):
    """Says which file is, and how."""


class Manifest(NamedTuple):
    commit: int
    rank: int | None  # None for the part that all ranks share
    run: int  # tells apart the commits of two runs that have got equal numbers
    size: int
    has_local_parts: bool
    last_whole: int  # the latest commit that all ranks were known to have written, or 0
    outline: Mapping[str, str]  # of the state as the program made it
    files: Mapping[str, str] = {}  # with the SHA-256 of each

    @property
    def name(self) -> str:
        return f"commit-{self.commit:09}" + ("" if self.rank is None else f".rank-{self.rank}")


class Listing(NamedTuple):
    program: str
    manifests: list[Manifest]
    damage: dict[int, str]  # by commit


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None
        self._own_bytes = 0

    def open(self, run: int, generation: int, rank: int) -> None:
        """Locks this rank's byte. No child process inherits such a lock."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        _check_private(self.path, self.path.stat())
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        start = (run + 1) * _BYTES_OF_A_RUN
        self._own_bytes = start + generation % _GENERATIONS * _RANKS
        fcntl.lockf(self._lock, fcntl.LOCK_EX, 1, self._own_bytes + rank)
        give_up = time.monotonic() + LOCK_SECONDS
        while self._is_locked(0, start) or self._is_locked(start + _BYTES_OF_A_RUN, 0):
            if time.monotonic() > give_up:
                raise StateFolderError(
                    f"A running job keeps its state in {self.path}. Give this one another folder, "
                    "or end that one. `hvdrun --status` lists your jobs."
                )
            time.sleep(0.05)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def _is_locked(self, start: int, length: int) -> bool:
        """By another process. A length of 0 reaches to the end."""
        assert self._lock is not None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._lock, fcntl.LOCK_UN, length, start)
        return False

    def is_first(self, rank: int) -> bool:
        """Once all ranks have opened theirs: whether no lower one has this same folder."""
        return not (rank and self._is_locked(self._own_bytes, rank))

    def _parts(self) -> list[tuple[int, Path]]:
        matches = ((_PART.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted((int(match[1]), path) for match, path in matches if match)

    def survey(self) -> Listing:
        listing = Listing("", [], {})
        for commit, path in self._parts():
            try:
                listing.manifests.append(_read_manifest(path))
            except Damaged as damage:
                listing.damage[commit] = str(damage)
        with suppress(FileNotFoundError):
            named = (self.path / _PROGRAM).read_text("utf-8", errors="replace").strip()
            listing = listing._replace(program=named if self._parts() else "")
        return listing

    def adopt(self, program: str) -> None:
        """For a job that may use the folder, while none of its ranks is writing."""
        for path in self.path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):  # the first write will tell of a full disk
            (draft := self._new_draft()).mkdir(0o700)
            _write(draft / _PROGRAM, lambda file: file.write(f"{program}\n".encode()))
            os.replace(draft / _PROGRAM, self.path / _PROGRAM)
            draft.rmdir()

    def read(self, manifest: Manifest) -> dict[str, bytes]:
        files = {name: _read(self.path / manifest.name / name) for name in manifest.files}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != manifest.files[name]:
                raise Damaged(f"{self.path / manifest.name / name} does not match its checksum")
        return files

    def _new_draft(self) -> Path:
        return self.path / f"{_UNFINISHED}{secrets.token_hex(8)}"

    def write(self, manifest: Manifest, files: Files) -> None:
        draft = self._new_draft()
        try:
            draft.mkdir(0o700)
            digests = {name: _write(draft / name, fill) for name, fill in files.items()}
            fields = {"format": FORMAT, **manifest._replace(files=digests)._asdict()}
            text = json.dumps({**fields, "sha256": _digest(fields)}, indent=1)
            _write(draft / _MANIFEST, lambda file: file.write(text.encode()))
            _sync(draft)
            try:
                draft.rename(self.path / manifest.name)
            except OSError as error:  # hosts whose locks are their own each write to one folder
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            _sync(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def prune(self, newest: int, also_kept: Collection[int]) -> None:
        """Removes the commits before the one before `newest`."""
        parts = self._parts()
        numbers = [commit for commit, _ in parts]
        previous = numbers[: bisect_left(numbers, newest)][-1:]
        for commit, path in parts:
            if commit < newest and commit not in (*previous, *also_kept):
                with suppress(OSError):
                    shutil.rmtree(path.rename(self._new_draft()))


def _check_private(path: Path, facts: os.stat_result) -> None:
    if facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise StateFolderError(
            f"Another user can write to {path}, and opening a state runs the code in it. Give a "
            "folder that does not exist yet, or make this one yours alone with chmod -R go-w."
        )


def _read(path: Path) -> bytes:
    """A folder above ours may have let somebody swap it, so each file's owner counts too."""
    try:
        with path.open("rb") as file:
            _check_private(path, os.fstat(file.fileno()))
            return file.read()
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror})") from None


def _digest(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _read_manifest(part: Path) -> Manifest:
    try:
        fields = json.loads(_read(part / _MANIFEST))
        is_intact = fields.pop("sha256") == _digest(fields)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_intact = False
    if not is_intact:
        raise Damaged(f"{part / _MANIFEST} does not match its checksum")
    if (version := fields.pop("format")) != FORMAT:
        raise StateFolderError(
            f"{part} has format {version}, and this hvdbind reads format {FORMAT}. Upgrade it."
        )
    if (manifest := Manifest(**fields)).name != part.name:
        raise Damaged(f"{part} was written as {manifest.name}")
    return manifest


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush, self.hash = file, file.flush, hashlib.sha256()

    def write(self, data: Any) -> int:
        raw = data.raw() if hasattr(data, "raw") else data  # pickle's buffer may be in columns
        self.hash.update(raw)
        return self._file.write(raw)


def _write(path: Path, fill: Callable[[Any], object]) -> str:
    """Returns the checksum."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        fill(hashing := _Hashing(file))
        file.flush()
        os.fsync(file.fileno())
    return hashing.hash.hexdigest()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
