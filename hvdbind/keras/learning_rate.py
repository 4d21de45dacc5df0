"""The callbacks that change the learning rate."""

from __future__ import annotations

from typing import Any, Callable

from hvdbind.common.basics import rank, size
from hvdbind.keras.library import keras
from hvdbind.keras.slots import velocities_of
from hvdbind.keras.values import read, write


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
