"""Finds a program's GradScalers, which do not tell an optimizer of themselves."""

from __future__ import annotations

import gc
import inspect
import traceback
from typing import Any, NamedTuple

import torch

from hvdbind.common.snapshots import instances

SCALER: Any = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


class ScaledStep(NamedTuple):
    """A call of `scaler.step(optimizer)` that has yet to decide."""

    scaler: Any
    optimizer: Any

    @property
    def findings(self) -> dict[str, Any]:
        """The scaler's record of this optimizer, which is a new object after each `update`."""
        record: dict[str, Any] = self.scaler._per_optimizer_states[id(self.optimizer)]
        return record

    def is_skipped(self) -> bool:
        """It unscales the gradients now, as the scaler is about to do."""
        if self.findings["stage"].name == "READY":
            self.scaler.unscale_(self.optimizer)
        return any(self.findings["found_inf_per_device"].values())


def scaled_step() -> ScaledStep | None:
    """The one that has called us, if any."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is inspect.unwrap(SCALER.step).__code__:
            return ScaledStep(frame.f_locals["self"], frame.f_locals["optimizer"])
    return None


def scales_in_use() -> list[float]:
    """Of those that have scaled a loss. It searches all of Python's objects."""
    gc.collect()  # since one that was dropped is not in use
    scalers: list[Any] = instances(SCALER)
    return [each.get_scale() for each in scalers if vars(each).get("_scale") is not None]
