"""Optimizers that hold other optimizers, as Lookahead, SAM and the trainers' wrappers do."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import torch

from hvdbind.torch.parameters import parameters_of


def is_optimizer(value: object) -> bool:
    """Many wrappers have an optimizer's methods, and are no `torch.optim.Optimizer`."""
    if isinstance(value, torch.optim.Optimizer):
        return True
    steps = all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad"))
    return steps and hasattr(value, "param_groups") and hasattr(value, "__dict__")


def nested_optimizers(optimizer: Any) -> list[Any]:
    """The optimizer itself, and then all that it holds, in the same order on every rank."""
    found = [optimizer]
    for outer in found:  # which grows
        for _, value in sorted(vars(outer).items()):
            for inner in _as_sequence(value):
                if is_optimizer(inner) and not any(inner is known for known in found):
                    found.append(inner)
    return found


def _as_sequence(value: Any) -> Any:
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else [value]


def callers_that_read_gradients(optimizer: Any) -> list[Any]:
    """The wrappers of just its parameters that are calling it, and whose `step` uses `.grad`."""
    found = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name not in ("step", "zero_grad"):
            continue
        caller: Any = frame.f_locals.get("self")
        if is_optimizer(caller) and any(each is optimizer for each in nested_optimizers(caller)):
            code = getattr(inspect.unwrap(type(caller).step), "__code__", None)
            own, inner = (set(parameters_of(each.param_groups)) for each in (caller, optimizer))
            if code and "grad" in code.co_names and own == inner:
                found.append(caller)
    return found


def is_holding_back(optimizer: Any) -> bool:
    """Whether it is accelerate's wrapper, and ignores `step` and `zero_grad` to sum gradients."""
    return not getattr(vars(optimizer).get("gradient_state"), "sync_gradients", True)
