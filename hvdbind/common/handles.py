"""The numbers that stand for async ops."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from hvdbind.common import job
from hvdbind.contract.engine import Handle

_numbers = itertools.count(1)


class _Single(NamedTuple):
    """A handle for a group of one, whose result is not a list."""

    group: Handle

    def poll(self) -> bool:
        return self.group.poll()

    def wait(self) -> Any:
        return self.group.wait()[0]


def issue(handle: Handle) -> int:
    """A number for which `synchronize` will return a tuple of results."""
    number = next(_numbers)
    job.current().handles[number] = handle
    return number


def issue_single(handle: Handle) -> int:
    return issue(_Single(handle))


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting."""
    pending = job.connected().handles.get(handle)
    if pending is None:
        raise ValueError(f"Handle {handle!r} was not created or has been synchronized already.")
    return pending.poll()


def synchronize(handle: int) -> Any:
    """Waits for an async op and returns its result. As in Horovod, a spent handle gives None."""
    if not isinstance(handle, int):
        raise TypeError(f"synchronize takes the handle of an async op, not {handle!r}.")
    handles = job.connected().handles
    pending = handles.get(handle)
    if pending is None:
        return None
    try:
        result = pending.wait()
    finally:
        if pending.poll():  # else a signal cut the wait short, and the caller may try again
            handles.pop(handle, None)
    return tuple(result) if isinstance(result, list) else result
