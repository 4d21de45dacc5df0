"""What hvdbind adds to Keras's list of callbacks for the length of one `fit`."""

from __future__ import annotations

from typing import Any

from hvdbind.keras.library import keras


class Addition(keras.callbacks.Callback):
    """A callback that the program did not list."""


def remove_from(listed: Any) -> None:
    """A program may give the same CallbackList to `fit` again."""
    listed.callbacks = [each for each in listed.callbacks if not isinstance(each, Addition)]
    for name in ("on_train_batch_begin", "on_train_batch_end"):
        vars(listed).pop(name, None)


def find(listed: Any, kind: type) -> list[Any]:
    return [callback for callback in listed.callbacks if isinstance(callback, kind)]


def monitor_of(callback: Any) -> str | None:
    """The metric that a callback decides by, as EarlyStopping and its kin name it."""
    monitor = getattr(callback, "monitor", None)
    return (
        monitor if isinstance(monitor, str) and getattr(callback, "save_best_only", True) else None
    )


def steps_of(listed: Any) -> int | None:
    """The length of an epoch, if Keras knows it."""
    steps: int | None = (getattr(listed, "params", None) or {}).get("steps")
    return steps
