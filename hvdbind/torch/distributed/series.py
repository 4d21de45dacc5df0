"""Names the ops that a future's callback starts, so that they pair whatever the timing.

Callbacks run on several threads, in an order that differs by rank, so their ops cannot take the
group's next number. Each callback has a series of its own instead, which is named after the op that
it follows. That op's group is left out, so that a callback may go on in a group that crosses it.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Callable
from weakref import WeakKeyDictionary

import torch


class Series:
    def __init__(self, name: str, job: object) -> None:
        self._name, self.job = name, job
        self._counts: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def take(self, group: str = "") -> str:
        """The next name in that group, or with none for a future's next callback."""
        return f"{self._name}.{next(self._counts[group])}"


class _Running(threading.local):
    series: Series | None = None  # of the callback that this thread is in


running = _Running()
of_future: WeakKeyDictionary[Any, Series] = WeakKeyDictionary()  # only of those that follow our ops


def follow_callbacks() -> None:
    """`then` returns torch's own class, so no subclass of ours could follow a chain of them."""
    core: Any = torch._C
    core.Future.then = _naming_its_callback(core.Future.then)
    core.Future.add_done_callback = _naming_its_callback(core.Future.add_done_callback)
    core._collect_all = _passing_the_name_on(core._collect_all)


def _naming_its_callback(attach: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(attach)
    def attach_named(future: Any, callback: Callable[[Any], Any]) -> Any:
        if not (parent := of_future.get(future)):
            return attach(future, callback)
        name = parent.take()
        following = attach(future, functools.partial(_run, Series(name, parent.job), callback))
        if following is not None:
            of_future[following] = Series(f"{name}.then", parent.job)
        return following

    return attach_named


def _passing_the_name_on(collect_all: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(collect_all)
    def collect(futures: Any) -> Any:
        collected = collect_all(futures)
        if parent := next(filter(None, map(of_future.get, futures)), None):
            of_future[collected] = Series(parent.take(), parent.job)
        return collected

    return collect


def _run(series: Series, callback: Callable[[Any], Any], future: Any) -> Any:
    outer, running.series = running.series, series
    try:
        return callback(future)
    finally:
        running.series = outer
