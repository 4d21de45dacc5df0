"""Lets the `fit` after an elastic reset go on where the interrupted one stopped.

Keras itself would begin the epoch again, and have its callbacks forget what they have counted.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hvdbind.common.basics import size
from hvdbind.keras.additions import Addition, find, monitor_of, steps_of
from hvdbind.keras.distribution import distributions_of
from hvdbind.keras.elastic import (
    CommitStateCallback,
    KerasState,
    Progress,
    UpdateBatchStateCallback,
)
from hvdbind.keras.library import keras
from hvdbind.keras.values import steps_per_execution

_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
_COUNTERS = ("best", "best_epoch", "best_weights", "cooldown_counter", "wait", _SWAPPED)


def arrange(listed: Any) -> None:
    if not (commits := find(listed, CommitStateCallback)):
        return
    others = [each for each in listed.callbacks if not isinstance(each, CommitStateCallback)]
    state = commits[0].state
    keepers = [_ProgressKeeper(listed, state)] if isinstance(state, KerasState) else []
    listed.callbacks = [*others, *keepers, *commits]


class _ProgressKeeper(Addition):
    def __init__(self, listed: Any, state: KerasState) -> None:
        super().__init__()
        self._listed = listed
        self._state = state
        self._steps = steps_of(listed)
        # The ranks' lists differ, so a callback is known by what it does.
        self._counting: dict[str, Any] = {}
        numbers = Counter[str]()
        for callback in listed.callbacks:
            if monitor_of(callback) or hasattr(callback, _SWAPPED):
                kind = f"{type(callback).__name__} of {monitor_of(callback)}"
                numbers[kind] += 1
                self._counting[f"{kind} {numbers[kind]}"] = callback

    def on_train_begin(self, logs: Any = None) -> None:
        earlier, finished = self._state.fit_progress, 0
        if earlier and earlier.interrupted:
            for name, callback in self._counting.items():
                vars(callback).update(earlier.counters.get(name, {}))
            finished = self._finished_batches(earlier)
        if finished:
            self._state.batch = finished - 1  # type: ignore[attr-defined]
            _pass_over(self._listed, finished)
        self._note(finished)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._note(batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._note(0)

    def on_train_end(self, logs: Any = None) -> None:
        self._state.fit_progress = None

    def _note(self, batches: int) -> None:
        counters = {
            name: {key: vars(callback)[key] for key in _COUNTERS if key in vars(callback)}
            for name, callback in self._counting.items()
        }
        self._state.fit_progress = Progress(counters, self._steps, size(), batches)

    def _finished_batches(self, earlier: Progress) -> int:
        """None count if the program may leave them out by itself, or has set `state.batch`."""
        steps, batch = self._steps, getattr(self._state, "batch", None)
        is_tracked = find(self._listed, UpdateBatchStateCallback) and batch == earlier.batches - 1
        if not (is_tracked and steps and earlier.steps):
            return 0
        # The same data, divided among another number of ranks, differs only by rounding.
        difference = abs(steps * size() - earlier.steps * earlier.ranks)
        is_redivided = size() != earlier.ranks and difference < size() + earlier.ranks
        if steps != earlier.steps and not is_redivided:
            return 0
        finished: int = earlier.batches * steps // earlier.steps
        # A reset drops the gradients of passes that have not yet made a step.
        passes = max(
            (each.options.passes for each in distributions_of(self._state.model)), default=1
        )
        return finished - finished % passes


def _pass_over(listed: Any, batches: int) -> None:
    """Has `fit` draw the first batches of its first epoch, with no training and no callbacks."""
    model, begin, end = listed.model, listed.on_train_batch_begin, listed.on_train_batch_end
    train, together = model.train_function, steps_per_execution(model)
    executions, is_passing = batches // together, False

    def draw(*arguments: Any) -> Any:
        """On JAX the function also takes and returns the model's state."""
        model.train_function = train
        *state, data = arguments
        if isinstance(data, Iterator):  # the other backends draw for an execution at once
            list(itertools.islice(data, together if keras.backend.backend() == "tensorflow" else 1))
        return ({}, *state) if state else {}

    def on_train_batch_begin(batch: int, logs: Any = None) -> None:
        nonlocal executions, is_passing
        if is_passing := executions > 0:
            executions -= 1
            model.train_function = draw
        else:
            begin(batch, logs)

    def on_train_batch_end(batch: int, logs: Any = None) -> None:
        if not is_passing:
            end(batch, logs)

    listed.on_train_batch_begin, listed.on_train_batch_end = (
        on_train_batch_begin,
        on_train_batch_end,
    )
