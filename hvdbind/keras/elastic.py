"""Elastic training for Keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState, State
from hvdbind.common.recovery import abandon_rounds
from hvdbind.common.snapshots import outline_of
from hvdbind.keras.distribution import distribution_of, distributions_of
from hvdbind.keras.holdings import Holdings
from hvdbind.keras.library import backend, keras
from hvdbind.keras.variables import build

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

run = backend.hvd.elastic.run


class Progress(NamedTuple):
    """How far a `fit` has come, beyond what the model shows."""

    counters: dict[str, dict[str, Any]]  # for each callback that has any
    steps: int | None  # in an epoch
    ranks: int
    batches: int = 0  # that the current epoch has finished
    interrupted: bool = False


class KerasState(ObjectState):
    """The elastic state of a built `model` and its `optimizer`, by default the compiled one.

    Each other keyword becomes an attribute, as in ObjectState. Raises ValueError if the model is
    not built.

    A sync leaves out the optimizers' local variables, and a model that has any is written to disk
    for each rank. After a reset, EarlyStopping, ReduceLROnPlateau and ModelCheckpoint keep their
    counts and best values.
    """

    _constants: dict[Any, Any] | None = None  # such as vocabularies, once they have been read

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not getattr(model, "built", True):
            raise ValueError("Model must be built first. Call model.build(input_shape).")
        self.model, self.optimizer = model, optimizer or model.optimizer
        self.fit_progress: Progress | None = None
        # A new worker must have the slots before its first step, to take the others' values.
        build(self.optimizer, list(model.trainable_variables))
        super().__init__(backend.hvd.broadcast_object, rank, **kwargs)
        self._save_model()

    def _holdings(self, local: Sequence[Any] = ()) -> Holdings:
        return Holdings(self.model, self.optimizer, local)

    def _live_objects(self) -> dict[str, Any]:
        parts = [*getattr(self.model, "layers", ()), *self.model.variables]
        named = {f"part {index}": part for index, part in enumerate(parts)}
        return {**named, "model": self.model, "optimizer": self.optimizer}

    def _save_model(self) -> None:
        self._saved_model = self._holdings().capture(), self.fit_progress

    def save(self) -> None:
        self._save_model()
        super().save()

    def restore(self) -> None:
        snapshot, self.fit_progress = self._saved_model
        self._holdings().install(snapshot)
        abandon_rounds()
        super().restore()

    def sync(self) -> None:
        """Gives every rank the state of rank 0, but for the optimizers' local variables."""
        if "model" not in self._local_names:
            shared = self._holdings(self._local_variables())
            own = None if rank() else (shared.capture(with_constants=True), self.fit_progress)
            snapshot, self.fit_progress = self._bcast_object(own)
            if rank():
                shared.install(snapshot)
        self._save_model()
        super().sync()

    def _local_variables(self) -> list[Any]:
        found = [distribution_of(self.optimizer), *distributions_of(self.model)]
        return [variable for each in found if each for variable in each.local_variables]

    def _markable(self) -> list[str]:
        """The model stands for its optimizers too."""
        return ["model", *super()._markable()]

    def _is_model_local(self) -> bool:
        return "model" in self._local_names or bool(self._local_variables())

    def _has_local_part(self) -> bool:
        return super()._has_local_part() or self._is_model_local()

    def _outline(self, local: bool) -> dict[str, str]:
        own = {"optimizer": type(self.optimizer).__name__} if not local else {}
        if local == self._is_model_local():
            own.update(outline_of({"variables": self._holdings().capture().values}))
        return {**super()._outline(local), **own}

    def _saved_parts(self, local: bool) -> dict[str, Any]:
        if local != self._is_model_local():
            return super()._saved_parts(local)
        if self._constants is None:
            self._constants = self._holdings().constants()
        snapshot, progress = self._saved_model
        whole = snapshot._replace(parts={**self._constants, **snapshot.parts})
        return {**super()._saved_parts(local), "model": whole, "progress": progress}

    def _take_parts(self, parts: dict[str, Any], local: bool) -> None:
        super()._take_parts(parts, local)
        if "model" in parts:
            progress = parts["progress"] and parts["progress"]._replace(interrupted=True)
            self._saved_model, self._constants = (parts["model"], progress), None

    def reset(self) -> None:
        if self.fit_progress:
            self.fit_progress = self.fit_progress._replace(interrupted=True)


class _StateCallback(keras.callbacks.Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        # Keras 3 may run batch callbacks on other threads, while the next step changes the weights.
        self.async_safe = False


class CommitStateCallback(_StateCallback):
    """Commits `state` after every `batches_per_commit` batches and after each epoch.

    It runs after the other callbacks, wherever it is listed, so that a commit holds their work.
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = batches_per_commit

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches == self.batches_per_commit:
            self._batches = 0
            # The last batch is left to the epoch's commit, or a reset would resume an empty epoch.
            if batch + 1 != (self.params or {}).get("steps"):
                self.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.commit()

    def commit(self) -> None:
        """Commits the state now."""
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Keeps the last finished batch in `state.batch`.

    With a KerasState, an epoch that a reset has interrupted then goes on after that batch. If the
    epoch's length has changed with the number of ranks, it passes over the same share. That epoch's
    training metrics cover the remaining batches. The epoch begins again if the program itself has
    changed its length.
    """

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in `state.epoch`, across resets."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
