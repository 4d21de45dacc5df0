"""Finds a program's GradScalers, which do not tell an optimizer of themselves."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import torch

from hvdbind.common.snapshots import instances

SCALER: type = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


def calling_scaler() -> Any:
    """The one whose `step` is under way, or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), SCALER):
            return frame.f_locals["self"]
    return None


def scales_in_use() -> list[float]:
    """Of those that have scaled a loss. It searches all of Python's objects."""
    scalers: list[Any] = instances(SCALER)
    return [each.get_scale() for each in scalers if vars(each).get("_scale") is not None]
