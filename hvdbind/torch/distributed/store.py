"""torch's Store over the engine's bulletin, so that the ranks share one without opening a port.

Each rank has a copy. A call is a note, which every rank applies to its copy in the same order, and
it returns once its own rank has. Reads are notes too, so they see every call that has returned.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from hvdbind.common import job
from hvdbind.contract.engine import Bulletin
from hvdbind.torch.distributed.work import dist, seconds_in

_TOPIC = "store"


class _Copy:
    """Values are text, with a character for each byte."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}

    def set(self, values: dict[str, str]) -> None:
        self.values.update(values)

    def read(self, keys: list[str]) -> list[str | None]:
        return list(map(self.values.get, keys))

    def keys(self) -> list[str]:
        return list(self.values)

    def append(self, key: str, value: str) -> None:
        self.values[key] = self.values.get(key, "") + value

    def add(self, key: str, amount: int) -> int | None:
        try:
            total = int(self.values.get(key, 0)) + amount
        except ValueError:
            return None
        self.values[key] = str(total)
        return total

    def compare_set(self, key: str, expected: str, desired: str) -> str:
        if self.values.get(key, "") == expected:
            self.values[key] = desired
        return self.values.get(key, expected)

    def delete(self, key: str) -> bool:
        return self.values.pop(key, None) is not None


class Replica:
    """This rank's copy in one job, and its calls that have yet to come back."""

    def __init__(self, bulletin: Bulletin, rank: int) -> None:
        self._bulletin, self._rank = bulletin, rank
        self._copy, self._numbers = _Copy(), itertools.count()
        self._answers: dict[int, deque[Any]] = {}
        bulletin.subscribe(_TOPIC, self._apply)

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = deque()
        try:
            self._bulletin.publish(_TOPIC, [self._rank, number, method, arguments])
            self._bulletin.wait_for(answer.__len__, "a call to torch's store", seconds)
        finally:
            del self._answers[number]
        return answer.pop()

    def wait(self, keys: Sequence[str], seconds: float) -> None:
        def are_set() -> bool:
            return all(key in self._copy.values for key in keys)

        self._bulletin.wait_for(
            are_set, f"the wait for {', '.join(keys)} in torch's store", seconds
        )

    def _apply(self, note: list[Any]) -> None:
        rank, number, method, arguments = note
        is_ours = rank == self._rank
        if is_ours or method not in ("read", "keys"):
            result = getattr(self._copy, method)(*arguments)
            if is_ours and (answer := self._answers.get(number)) is not None:
                answer.append(result)


def replica() -> Replica:
    current = job.connected()
    return current.one(Replica, current.engine.bulletin, current.place.rank)


class _Store(dist.Store):
    def _call(self, method: str, *arguments: Any) -> Any:
        return replica().call(seconds_in(self.timeout), method, *arguments)

    def set(self, key: str, value: bytes) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        self._call("set", dict(zip(keys, map(_as_text, values))))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        while None in (values := self._call("read", keys)):
            self.wait(keys)
        return list(map(_as_bytes, values))

    def check(self, keys: list[str]) -> bool:
        return None not in self._call("read", keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self.check(keys):
            replica().wait(keys, seconds_in(timeout or self.timeout))

    def append(self, key: str, value: bytes) -> None:
        self._call("append", key, _as_text(value))

    def add(self, key: str, value: int) -> int:
        if (total := self._call("add", key, value)) is None:
            raise ValueError(f"The value of {key!r} is no number, so nothing can be added to it.")
        return int(total)

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return _as_bytes(self._call("compare_set", key, _as_text(expected), _as_text(desired)))

    def delete_key(self, key: str) -> bool:
        return bool(self._call("delete", key))

    def num_keys(self) -> int:
        return len(self._call("keys"))

    def clone(self) -> _Store:
        return self

    def has_extended_api(self) -> bool:
        return True

    # torch's C++ looks for these under its own names.
    deleteKey, getNumKeys = delete_key, num_keys


def _as_text(value: bytes | str) -> str:
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")


def _as_bytes(text: str) -> bytes:
    return text.encode("latin-1")


_STORE = _Store()  # torch holds only its C++ half


def under(prefix: str) -> Any:
    return dist.PrefixStore(prefix, _STORE)
