"""Keeps an async op's name taken for a moment after its end, as the other frameworks do.

A duplicate then fails on the last rank to submit too, whose first op ends at once. Any wait frees
all names, since the program may have learned from it that the op has ended.
"""

from __future__ import annotations

import functools
import time
from typing import Any, Callable, TypeVar, cast

from hvdbind._native import NAME_TAKEN_SECONDS
from hvdbind.mxnet import c_api

Key = tuple[int, str, str]  # the process set, the kind of op and the name
F = TypeVar("F", bound=Callable[..., Any])

_taken_until: dict[Key, float] = {}
free_all = _taken_until.clear
c_api.after_each_waitall(free_all)


def take(key: Key) -> None:
    _taken_until[key] = time.monotonic() + NAME_TAKEN_SECONDS


def is_taken(key: Key) -> bool:
    return time.monotonic() < _taken_until.get(key, 0)


def freeing(blocking: F) -> F:
    @functools.wraps(blocking)
    def call(*args: Any, **kwargs: Any) -> Any:
        free_all()
        return blocking(*args, **kwargs)

    return cast(F, call)
