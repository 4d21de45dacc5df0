"""The clock that says how long this process has waited for others.

Tests set its speed. They can then meet the real limits in a moment, and only where they mean to.
"""

from __future__ import annotations

import time
from typing import NamedTuple


class _Setting(NamedTuple):
    speed: float
    offset: float


_setting = _Setting(speed=1.0, offset=0.0)


def now() -> float:
    """Seconds since a fixed moment."""
    speed, offset = _setting
    return speed * time.monotonic() + offset


def set_speed(speed: float) -> None:
    """From now on, each real second counts as that many."""
    global _setting
    _setting = _Setting(speed, offset=now() - speed * time.monotonic())
