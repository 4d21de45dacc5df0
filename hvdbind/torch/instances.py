"""Finds the program's objects that a call concerns but was not given, such as a tensor's module.

The search takes some 100 ms, so it is only for rare events: an error, a broadcast or a rollback.
"""

from __future__ import annotations

import gc
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """It misses objects that were made before a call to `gc.freeze`."""
    everything = gc.get_objects()
    # By their types, since `isinstance` would run the code of proxies and lazy modules.
    kinds = {found for found in set(map(type, everything)) if issubclass(found, kind)}
    return [found for found in everything if type(found) in kinds]
