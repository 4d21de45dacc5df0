"""Horovod's Keras callbacks."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from hvdbind.common import job
from hvdbind.common.basics import rank, size
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.keras.distribution import optimizers_of, outer_of
from hvdbind.keras.holdings import Holdings
from hvdbind.keras.library import backend, keras
from hvdbind.keras.variables import build, read, velocities_of, write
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
    state also goes before that batch, so that it counts like any other. With
    `sync_hosts_every` on the model's only optimizer, it then goes only that once.

    The state is the weights of every dtype, seed generators, vocabularies, what `adapt` has found,
    a layer's TensorFlow variables, generators and hash tables, a wrapped torch module's buffers,
    and every optimizer that the model has as an attribute, with its learning rate, moving average
    and loss scale. Local variables and their slots stay on their rank, and so do the tables and
    vocabularies of a model that has any. A subclass with its own `on_batch_end` copies only after
    the first batch. The replica check waits for this callback, and for the first
    `steps_per_execution`.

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
        """Returns whether the next `fit` broadcasts, as a new worker's does after a reset."""
        return not self.broadcast_done or self._job not in (None, job.current())

    def on_train_begin(self, logs: Any = None) -> None:
        self.broadcast_done = not self.is_due()
        if self.broadcast_done:
            return
        if all(backend.hvd.allgather_object(self.model.built and not self._is_customized())):
            is_enough = self._build_for_local_steps()
            self._broadcast()
            if is_enough:
                self.broadcast_done, self._job = True, job.current()
                return
        pending_broadcasts.add(self)

    def _build_for_local_steps(self) -> bool:
        """Makes the state whole, as a later broadcast would undo the other hosts' first step."""
        optimizer, *others = optimizers_of(self.model) or [None]
        if others or not outer_of(optimizer):
            return False
        build(optimizer, list(self.model.trainable_variables))
        return True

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


# The callbacks that change the learning rate.


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    A number as `multiplier` is applied once more with each epoch. Without `staircase` the rate
    changes with every batch, and the epoch is fractional. `momentum_correction` rescales the
    momentum along with the rate (Goyal et al., "Accurate, Large Minibatch SGD", 2017).

    `steps_per_epoch` is needed without `staircase` if Keras does not know it, or `fit` raises
    ValueError.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("Parameter `initial_lr` is required: the rate before any change.")
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else _decay(multiplier, start_epoch)
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if (
            not self.steps_per_epoch
            and self.params.get("samples")
            and self.params.get("batch_size")
        ):
            self.steps_per_epoch = self.params["samples"] // self.params["batch_size"]
        if not (self.staircase or self.steps_per_epoch):
            raise ValueError(
                f"The length of an epoch is unknown. Give {type(self).__name__} steps_per_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / (self.steps_per_epoch or 1))
        elif batch == 0:
            self._set_rate(epoch)

    def _set_rate(self, epoch: float) -> None:
        optimizer = self.model.optimizer
        old, new = float(read(optimizer.learning_rate)), self.initial_lr * self.multiplier(epoch)
        write(optimizer.learning_rate, new)
        if self.momentum_correction and old:
            # The buffers, since the coefficient is a constant of the traced training step.
            for velocity in velocities_of(optimizer):
                write(velocity, read(velocity) * (new / old))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(read(self.model.optimizer.learning_rate))


def _decay(factor: float, start_epoch: int) -> Callable[[float], float]:
    return lambda epoch: float(factor ** (epoch - start_epoch))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from `initial_lr / size()` to `initial_lr`, over `warmup_epochs`.

    With `verbose` it says when it is done. The other arguments are those of
    LearningRateScheduleCallback.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs  # after this batch
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            rate = float(read(self.model.optimizer.learning_rate))
            print(f"\nEpoch {epoch + 1}: the warm-up has brought the learning rate to {rate:g}.")
