"""The numbers that stand for async ops."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Callable, NamedTuple

from hvdbind.common import job
from hvdbind.common.job import handles
from hvdbind.contract.engine import Handle


class _Mapped(NamedTuple):
    group: Handle
    function: Callable[..., list[Any]]

    def poll(self) -> bool:
        return self.group.poll()

    def wait(self) -> list[Any]:
        return self.function(*self.group.wait())


class Collecting:
    """A handle whose results pass through `collect` once, in the thread that first sees them."""

    def __init__(
        self, handle: Handle, collect: Callable[[list[Any]], list[Any]],
        errors: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:  # fmt: skip
        """`errors` turns the engine's into the framework's."""
        self._errors = errors
        self._handle = handle
        self._collect = collect
        self._results: list[Any] | None = None

    def poll(self) -> bool:
        if done := self._handle.poll():
            with suppress(Exception):  # which `wait` will raise again
                self.wait()
        return done

    def wait(self) -> list[Any]:
        if self._results is None:
            with self._errors():
                self._results = self._collect(self._handle.wait())
        return self._results


def has_failed(handle: Handle) -> bool:
    """Whether the op has ended in an error. If not, what ended a wait for it came from a signal."""
    try:
        if handle.poll():
            handle.wait()
    except Exception:
        return True
    return False


def issue(handle: Handle) -> int:
    """A number for which `synchronize` will return a tuple of results."""
    return handles.issue(handle)


def issue_single(handle: Handle) -> int:
    """Likewise for a group of one, whose result is not in a tuple."""
    return handles.issue_single(handle)


def issue_mapped(handle: Handle, function: Callable[..., list[Any]]) -> int:
    """`function` takes the op's results, and gives those for the caller."""
    return issue(_Mapped(handle, function))


def poll(handle: int) -> bool:
    """Returns whether `synchronize(handle)` would return without waiting.

    Raises ValueError for a handle that is unknown or spent.
    """
    job.connected()
    pending: Handle | None = handles.find(handle)
    if pending is None:
        raise ValueError(f"Handle {handle!r} was not created or has been synchronized already.")
    return pending.poll()


def synchronize(handle: int) -> Any:
    """Waits for the async op of `handle`, and returns its result or raises its error.

    If a signal handler's exception ends the wait, the op goes on, and may be waited for again. As
    in Horovod, a spent handle gives None. Raises TypeError for anything but a handle.
    """
    return handles.collect(handle)
