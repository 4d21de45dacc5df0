"""`sync_hosts_every` for optax, and the exchange that Keras makes on JAX too."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from hvdbind.contract.framework import Tensor
from hvdbind.jax import trees
from hvdbind.jax.accumulation import call
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.mpi_ops import apply_to_leaves
from hvdbind.jax.nesting import require_outermost
from hvdbind.training.hosts import AVERAGE_CHANGES, HostCheck, HostRule
from hvdbind.training.replicas import checksum
from hvdbind.xla import ffi
from hvdbind.xla.ffi import OPERANDS, Buffer

T = TypeVar("T")

_numbers = itertools.count()


class HostLink:
    """The two ops of an exchange, eager or traced."""

    def __init__(self, rule: HostRule, compression: Any) -> None:
        self._rule = rule
        self._compression = compression
        self._number = next(_numbers)

    def agree(self, steps: Tensor, anchors: Mapping[str, Tensor]) -> Tensor:
        call(_agree(self._number, self._rule, list(anchors)), [steps, *anchors.values()], [])
        return steps

    def average(self, changes: list[Tensor]) -> list[Tensor]:
        return list(apply_to_leaves(AVERAGE_CHANGES, changes, self._compression))


@ffi.register("jax.hosts")
def _agree(number: int, rule: list[Any], names: list[str]) -> ffi.Handler:
    """Each distinct instruction has a handler of its own, and so a check."""
    check = HostCheck(HostRule(*rule), OPERANDS)

    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        steps, *anchors = map(Buffer.view, operands)
        check.agree(int(steps), lambda: list(map(checksum, names, anchors)))

    return run


def choose(condition: Tensor, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """In eager code, a cond would compile in each call."""
    if is_tracing():
        return jax.lax.cond(condition, then, otherwise)  # type: ignore[no-any-return]
    return then() if condition else otherwise()


class OuterState(NamedTuple):
    """The state with `sync_hosts_every`. Its lists have an entry for each inexact parameter."""

    steps: Any  # since the last exchange
    anchors: Any
    momenta: Any
    # By how much the program's own addition of an exchange's updates may miss the anchor.
    slacks: Any
    inner_state: Any


class Rounds:
    """Goes around a transformation that reduces within each host."""

    def __init__(self, inner: Any, rule: HostRule, compression: Any) -> None:
        self._inner = inner
        self._rule = rule
        self._link = HostLink(rule, compression)

    def init(self, params: Any) -> OuterState:
        weights = _Weights(params).values
        anchors, momenta = (list(map(jnp.zeros_like, weights)) for _ in range(2))
        momenta = momenta if self._rule.momentum else []
        return OuterState(jnp.int32(0), anchors, momenta, _exact(weights), self._inner.init(params))

    def update(self, updates: Any, state: OuterState, params: Any = None, **extra: Any) -> Any:
        if params is None:
            raise ValueError("With sync_hosts_every, call update(grads, state, params).")
        require_outermost()
        weights = _Weights(params)
        anchors = _anchors(weights.values, state)
        updates, inner_state = self._inner.update(updates, state.inner_state, params, **extra)
        own = weights.among(updates)
        state = state._replace(steps=state.steps + 1, anchors=anchors, inner_state=inner_state)

        def exchange() -> tuple[list[Tensor], OuterState]:
            self._link.agree(state.steps, weights.named(anchors))
            moved = [(old + step).astype(old.dtype) for old, step in zip(weights.values, own)]
            ended = self._exchange(moved, state)
            steps = list(map(_update_to, ended.anchors, weights.values, own))
            return steps, ended._replace(slacks=list(map(_slack, ended.anchors, steps)))

        steps, state = choose(state.steps >= self._rule.every, exchange, lambda: (own, state))
        return weights.put(steps, into=updates), state

    def sync_hosts(self, params: Any, state: OuterState) -> tuple[Any, OuterState]:
        weights = _Weights(params)
        state = state._replace(anchors=_anchors(weights.values, state))
        self._link.agree(state.steps, weights.named(state.anchors))
        state = choose(
            state.steps > 0, lambda: self._exchange(weights.values, state), lambda: state
        )
        copies = list(map(jnp.copy, state.anchors))  # as a step may donate both
        return weights.put(copies, into=params), state._replace(slacks=_exact(copies))

    def _exchange(self, weights: list[Tensor], state: OuterState) -> OuterState:
        new, momenta = self._rule.exchange(
            self._link.average, weights, state.anchors, state.momenta
        )
        return state._replace(steps=jnp.zeros_like(state.steps), anchors=new, momenta=momenta)


class _Weights:
    """The inexact leaves of the parameters, and their places in any tree of that structure."""

    def __init__(self, params: Any) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        leaves, self._params = trees.read(leaves), params
        self._places = [place for place, leaf in enumerate(leaves) if _is_inexact(leaf)]
        self.values = [_as_array(leaves[place]) for place in self._places]

    def named(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        names = trees.readable_names([path for path, _ in jax.tree.leaves_with_path(self._params)])
        return {names[place]: value for place, value in zip(self._places, values)}

    def among(self, tree: Any) -> list[Tensor]:
        leaves = self._structure.flatten_up_to(tree)
        return [_as_array(leaves[place]) for place in self._places]

    def put(self, values: Sequence[Tensor], into: Any) -> Any:
        leaves = self._structure.flatten_up_to(into)
        for place, value in zip(self._places, values):
            leaves[place] = value
        return self._structure.unflatten(leaves)


def _as_array(leaf: Any) -> Tensor:
    """With no weak type, which would differ between the branches of a cond."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


def _is_inexact(leaf: Any) -> bool:
    return trees.is_numeric(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _anchors(weights: list[Tensor], state: OuterState) -> list[Tensor]:
    """A new round takes the weights, unless they are the last exchange's but for rounding.

    That rounding differs from host to host, and the anchors must not.
    """

    def take(weight: Tensor, anchor: Tensor, slack: Tensor) -> Tensor:
        return jnp.where(jnp.all(abs(weight - anchor) <= slack), anchor, weight)

    return choose(
        state.steps == 0,
        lambda: list(map(take, weights, state.anchors, state.slacks)),
        lambda: list(state.anchors),
    )


def _update_to(new: Tensor, old: Tensor, like: Tensor) -> Tensor:
    return (new.astype(jnp.result_type(new, like)) - old).astype(like.dtype)


def _slack(new: Tensor, update: Tensor) -> Tensor:
    errors = (jnp.finfo(each.dtype).eps * abs(each).max(initial=0) for each in (new, update))
    return 2 * sum(error.astype(jnp.float32) for error in errors)


def _exact(weights: Sequence[Tensor]) -> list[Tensor]:
    return [jnp.zeros((), jnp.float32) for _ in weights]
