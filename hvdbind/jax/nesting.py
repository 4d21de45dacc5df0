"""Refuses an optax transformation around ours that would act on each rank's own gradients.

optax does not tell a transformation what it is part of, so the callers are read from the stack.
One that only passes the gradients on, or changes them linearly, gives what one process would.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Callable

import jax
import jax.numpy as jnp

from hvdbind.jax.trees import named_leaves

_PASSING_ON = frozenset({
    "flatten", "inject_hyperparams", "lookahead", "masked", "partition", "schedule_free",
    "split_real_and_imaginary", "with_extra_args_support",
})  # fmt: skip

is_probing: ContextVar[bool] = ContextVar("is_probing", default=False)


def _wrappers() -> Iterator[tuple[str, dict[str, Any]]]:
    """The transformations that are calling, each with its local variables."""
    frame: Any = inspect.currentframe()
    while frame := frame.f_back:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith("optax.") and "update" in code.co_name:
            yield code.co_qualname.partition(".")[0], frame.f_locals


def require_outermost() -> None:
    for wrapper, _ in _wrappers():
        if wrapper != "with_extra_args_support":
            raise ValueError(
                f"optax's {wrapper} is outside DistributedOptimizer, which with sync_hosts_every "
                "must see the weights and have the last word on the updates. Wrap only the "
                f"outermost optimizer: hvd.DistributedOptimizer({wrapper}(...))."
            )


class Nesting:
    def __init__(self) -> None:
        self._linear: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def check(self, grads: Any) -> None:
        """For `update` to call, with the gradients that it was given."""
        for wrapper, names in _wrappers():
            if not self._is_harmless(wrapper, names, grads):
                raise ValueError(
                    f"optax's {wrapper} is outside DistributedOptimizer, so it acts on each "
                    "rank's own gradients before they are reduced. Wrap only the outermost "
                    f"optimizer: hvd.DistributedOptimizer({wrapper}(...)). If you mean a "
                    "transformation to be local, call its update yourself, before ours."
                )

    def _is_harmless(self, wrapper: str, names: dict[str, Any], grads: Any) -> bool:
        """`names` are the wrapper's local variables."""
        if wrapper in ("chain", "named_chain"):
            return all(self._is_linear(*step, names, grads) for step in _earlier_steps(names))
        if wrapper == "MultiSteps":
            skip = names["self"]._should_skip_update_fn
            return getattr(skip, "__qualname__", "").startswith("MultiSteps.")  # it never skips
        if wrapper in ("conditionally_mask", "conditionally_transform"):
            return not names.get("forward_extra_args")  # so the step's number alone decides
        return wrapper in _PASSING_ON

    def _is_linear(
        self, update: Callable[..., Any], state: Any, names: dict[str, Any], grads: Any
    ) -> bool:
        """Only the leaves that reach us count, since a mask may hide the others."""
        if update in self._linear or type(state).__name__ == "DifferentiallyPrivateAggregateState":
            return True  # that one clips each example, which no other rank has

        def ours(given: Any) -> list[Any]:
            found = named_leaves(update(given, state, names["params"], **names["extra_args"])[0])
            return [found[path] for path in found.keys() & named_leaves(grads).keys() or found]

        def transpose(given: Any) -> Any:
            shapes = jax.eval_shape(ours, given)
            return jax.linear_transpose(ours, given)(jax.tree.map(jnp.zeros_like, shapes))

        token = is_probing.set(True)
        try:
            jax.eval_shape(transpose, names["updates"])
        except Exception:  # JAX has no one error for a function that it cannot transpose
            return False
        finally:
            is_probing.reset(token)
        self._linear.add(update)
        return True


def _earlier_steps(names: dict[str, Any]) -> list[tuple[Callable[..., Any], Any]]:
    """The members of a chain that have run in this call, each with its state."""
    state = names["state"]
    if "update_fns" in names:
        steps = list(zip(names["update_fns"], state))
    else:
        steps = [(member.update, state[name]) for name, member in names["transforms"]]
    return steps[: len(names["new_state"])]
