"""Sends values from a worker to the `callbacks` of its driver."""

from __future__ import annotations

from typing import Any

_queue: Any = None


def configure(queue: Any) -> None:
    """Sets what `log` puts its values into. An executor does so in each worker."""
    global _queue
    _queue = queue


def log(info_dict: Any) -> None:
    """Has each of the driver's callbacks called with the value. Without a queue it does nothing."""
    if _queue is not None:
        _queue.put(info_dict)
