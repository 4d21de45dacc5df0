"""Horovod's Keras callbacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdbind.common import job
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.keras.holdings import Holdings
from hvdbind.keras.learning_rate import LearningRateScheduleCallback, LearningRateWarmupCallback
from hvdbind.keras.library import backend, keras
from hvdbind.training.replicas import pending_broadcasts

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the state of the root's model and optimizers, but for `local_variables`.

    It does so after the first batch, when all of it exists. If every rank's model is built, the
    state also goes before that batch, so that it counts like any other.

    `root_rank` is the rank to copy from, and `device` places the ops of the Horovod engine.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self.ranks_must_agree = False  # whether a callback of any rank decides by a metric
        self._job: job.Job | None = None  # in which it has broadcast
        self._local: list[Any] = []
        single = hasattr(local_variables, "assign")
        for variable in [local_variables] if single else local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves `var` out of the broadcast. Raises ValueError unless it is a variable."""
        if not hasattr(var, "assign"):
            raise ValueError(f"local_variables takes variables, not {type(var).__name__}.")
        self._local.append(var)

    def is_due(self) -> bool:
        """Whether the next `fit` broadcasts. After a reset, a new worker's callback is about to."""
        return not self.broadcast_done or self._job not in (None, job.current())

    def on_train_begin(self, logs: Any = None) -> None:
        self.broadcast_done = not self.is_due()
        if self.broadcast_done:
            return
        if all(backend.hvd.allgather_object(self.model.built and not self._is_customized())):
            self._broadcast()
        pending_broadcasts.add(self)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done, self._job = True, job.current()
        pending_broadcasts.discard(self)

    def on_train_end(self, logs: Any = None) -> None:
        pending_broadcasts.discard(self)

    def _is_customized(self) -> bool:
        """Horovod broadcasts only from these methods, so clients choose what is local there."""
        return any(
            getattr(getattr(self, name), "__func__", None)
            is not getattr(BroadcastGlobalVariablesCallback, name)
            for name in ("on_batch_end", "on_train_batch_end")
        )

    def _broadcast(self) -> None:
        Holdings(self.model, local=self._local).broadcast(self.root_rank, self.device)


class MetricAverageCallback(keras.callbacks.Callback):
    """Gives every rank each metric's average over the ranks that have it.

    Later callbacks see the averages. So does an earlier one, for the metric that it monitors.

    `device` has no effect: the metrics are already on the host.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        averages = average_metrics(logs or {})
        if logs is not None:
            logs.update(averages)


def average_metrics(
    metrics: dict[str, Any], process_set: ProcessSet = global_process_set
) -> dict[str, Any]:
    """The average of each numeric metric that any rank has."""
    arrays = {name: np.asarray(value) for name, value in metrics.items()}
    own = {name: value for name, value in arrays.items() if value.dtype.kind in "fiu"}
    everyone = backend.hvd.allgather_object(own, process_set=process_set)
    averages = {}
    for name in dict.fromkeys(name for each in everyone for name in each):
        mean = np.mean([each[name] for each in everyone if name in each], axis=0)
        averages[name] = mean if mean.ndim else float(mean)
    return averages


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """A ModelCheckpoint that keeps only the best model, and has the same arguments.

    Set its `filepath` before training, or `fit` raises ValueError.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        save_weights_only: bool = False,
    ) -> None:
        acceptable = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(acceptable, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError(
                "Set BestModelCheckpoint's filepath before fit(): callback.filepath = ..."
            )
        super().on_train_begin(logs)
