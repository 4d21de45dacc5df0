"""Reduces a Keras optimizer's gradients exactly once, before anything else looks at them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable

from hvdbind.common.training import Options


class Distribution:
    def __init__(self, steps: Any, options: Options) -> None:
        self.steps = steps
        self.options = options
        self.minimizing = False
        self._applying = False  # an outer optimizer has reduced, and is calling the inner one
        self._program_reduces = False

    def apply(
        self,
        optimizer: Any,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[..., Any],
    ) -> Any:
        """`apply` is the optimizer's own way to take a list of gradients."""
        if self._applying or (self._program_reduces and not self.minimizing):
            return apply(grads)
        with self.flag("_applying"):
            if self.options.passes == 1:
                return apply(self.steps.reduce(grads, variables))
            return self.steps.accumulate(grads, variables, apply, lambda: _count_step(optimizer))

    def computed(self, grads: Sequence[Any], variables: Sequence[Any]) -> Sequence[Any]:
        """Keras 2 lets a program ask the optimizer for gradients, and Horovod reduces those.

        What such a program applies later, clipped perhaps, must not be reduced again.
        """
        if self.minimizing or self.options.passes > 1:
            return grads
        self._program_reduces = True
        return list(self.steps.reduce(grads, variables))

    @contextmanager
    def flag(self, name: str) -> Iterator[None]:
        setattr(self, name, True)
        try:
            yield
        finally:
            setattr(self, name, False)


def _count_step(optimizer: Any) -> Any:
    """As in Horovod, a pass that only accumulates still counts as an iteration."""
    return optimizer.iterations.assign_add(1)


def distribution_of(optimizer: Any) -> Distribution | None:
    """Also looks inside a LossScaleOptimizer."""
    found = getattr(optimizer, "_hvdbind", None)
    return found or getattr(getattr(optimizer, "inner_optimizer", None), "_hvdbind", None)
