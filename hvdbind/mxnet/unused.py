"""Parameters that only some ranks have used in a step, which Gluon's `ignore_stale_grad` allows.

Gluon skips a parameter whose gradient is stale. Here a stale gradient counts as zero, and every
rank updates the parameters that any rank has used.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hvdbind.training.buckets import natural_order


def trained(parameters: Iterable[Any]) -> list[Any]:
    """In an order that is the same on all ranks."""
    chosen = [parameter for parameter in parameters if parameter.grad_req != "null"]
    return sorted(chosen, key=lambda parameter: natural_order(parameter.name))


def used(parameters: Sequence[Any]) -> list[bool]:
    """Whether a backward pass of this rank has reached each since its last update."""
    return [any(data._fresh_grad for data in parameter.list_data()) for parameter in parameters]


def clear_stale(parameters: Sequence[Any]) -> None:
    for parameter in parameters:
        for data, grad in zip(parameter.list_data(), parameter.list_grad()):
            if not data._fresh_grad:
                grad[...] = 0


def mark_used(parameters: Sequence[Any], users: Sequence[float]) -> None:
    for parameter, count in zip(parameters, users):
        for data in parameter.list_data() if count else ():
            data._fresh_grad = True
