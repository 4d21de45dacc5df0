"""The clock that says how long this process has waited for others.

It stands still while the process is stopped, as when a scheduler suspends the whole job. Tests set
its speed. They can then meet the real limits in a moment, and only where they mean to.
"""

from __future__ import annotations

from typing import NamedTuple


class _Setting(NamedTuple):
    speed: float
    offset: float


_setting = _Setting(speed=1.0, offset=0.0)


def _running_seconds() -> float:
    from hvdbind import _native  # only now, as the launcher also runs from a checkout with no build

    return _native.running_seconds()


def now() -> float:
    """Seconds since a fixed moment. Whoever relies on it reads it several times a second."""
    speed, offset = _setting
    return speed * _running_seconds() + offset


def set_speed(speed: float) -> None:
    """From now on, each real second counts as that many."""
    global _setting
    _setting = _Setting(speed, offset=now() - speed * _running_seconds())
