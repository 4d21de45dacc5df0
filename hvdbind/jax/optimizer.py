"""DistributedOptimizer for optax."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, Callable, NamedTuple

import jax
import jax.numpy as jnp

from hvdbind.common.collectives import Call
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import ProcessSet, global_process_set, restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, Adasum, Average, Sum
from hvdbind.jax.compression import Compression
from hvdbind.jax.hosts import Rounds, choose
from hvdbind.jax.mpi_ops import apply_to_leaves
from hvdbind.jax.nesting import Nesting, is_probing
from hvdbind.jax.primitive import Rider
from hvdbind.jax.trees import is_numeric, merge, read, readable_names
from hvdbind.training.finite import FiniteCheck, Suspects, names_at, positions_not_finite
from hvdbind.training.hosts import host_rule, within_host
from hvdbind.training.reducer import Reducer
from hvdbind.training.replicas import Replica, checksum
from hvdbind.training.rules import GradientRule, check_passes
from hvdbind.xla import ffi
from hvdbind.xla.collectives import deliver
from hvdbind.xla.ffi import OPERANDS, Buffer, Operand


class AccumulatingState(NamedTuple):
    """The state with `backward_passes_per_step` above 1. Otherwise it is the inner optimizer's."""

    passes: Any  # since the last update
    sums: Any
    inner_state: Any


def DistributedOptimizer(
    optimizer: Any,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """An optax transformation that reduces the gradients over the ranks, and then runs `optimizer`.

    Wrap the outermost optimizer, so that clipping and checks for NaN see the reduced gradients.
    `update` raises ValueError inside an optax transformation that would act on this rank's own.

    With `backward_passes_per_step`, that many calls of `update` add up their gradients, and all but
    the last return zeros. Adasum combines the ranks' updates and not their gradients. `update`
    checks the replicas if it is given the parameters.

    `op` combines the gradients. With Average, they are divided by `gradient_predivide_factor`
    before the sum and scaled back after it. `average_aggregated_gradients` divides by the number of
    passes. `compression` shrinks gradients while they travel, and only the members of `process_set`
    train together.

    With `sync_hosts_every`, gradients are averaged only within each host. After that many steps the
    hosts average the change in their weights, and apply it with the learning rate `outer_lr` and
    Nesterov's `outer_momentum`. `update` then needs the parameters, and no optax transformation may
    surround this one. `params, state = optimizer.sync_hosts(params, state)` makes the hosts do so
    at once. Every rank must call it, and without `sync_hosts_every` it changes nothing.

    Otherwise these may surround it: `chain` and `named_chain`, if the members before it are linear;
    `MultiSteps` without `should_skip_update_fn`; `conditionally_mask` and `conditionally_transform`
    without `forward_extra_args`; `masked`, `partition`, `inject_hyperparams`, `flatten`,
    `lookahead`, `schedule_free` and `split_real_and_imaginary`. The extra arguments `value`,
    `grad`, `value_fn`, `grad_fn` and `obj_fn` are reduced too, so that a line search, SAM or Sophia
    sees the combined batch.

    Raises TypeError for something else than an optimizer, and ValueError for arguments that do not
    fit together.
    """
    import optax  # which only this function needs

    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise TypeError(f"Expected an optax optimizer, not {type(optimizer).__name__}.")
    if not isinstance(optimizer, optax.GradientTransformation):  # such as MultiSteps
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, False).check()
    hosts = host_rule(rule, sync_hosts_every, outer_lr, outer_momentum)
    inner = optax.with_extra_args_support(optimizer)
    steps: Any = _Reducing(inner, within_host(rule) if hosts else rule)
    if hosts:
        steps = Rounds(steps, hosts, compression)
    if check_passes(backward_passes_per_step) > 1:
        steps = _Accumulating(steps, backward_passes_per_step, average_aggregated_gradients)
    return _transformation_class()(steps.init, steps.update)


@functools.cache
def _transformation_class() -> type:
    import optax

    class DistributedTransformation(optax.GradientTransformationExtraArgs):
        """It has optax's two fields and no others, so that JAX can take it apart and rebuild it."""

        def sync_hosts(self, params: Any, state: Any) -> tuple[Any, Any]:
            given = params, state
            return merge(given, self.update.__self__.sync_hosts(*read(given)))  # type: ignore[no-any-return]

    return DistributedTransformation


class _Reducing:
    def __init__(self, inner: Any, rule: GradientRule) -> None:
        self.init = inner.init
        self._inner = inner
        self._rule = rule
        self._checker = Checker(rule)
        self._finite = FiniteCheck(rule.process_set)
        self._nesting = Nesting()

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if is_probing.get():  # what we return is the same on every rank, as a constant is
            return _zeros(updates), state
        if not self._rule.is_shared():
            return self._inner.update(updates, state, params, **extra)
        self._nesting.check(updates)
        check = self._checker.rider(list(_by_name(updates)), _by_name(params))
        if self._rule.op == Adasum:
            own, new_state = self._inner.update(updates, state, params, **extra)
            updates = reduced = self._reduce(own, check)
        else:
            extra, reduced = self._shared(extra), self._reduce(updates, check)
            updates, new_state = self._inner.update(reduced, state, params, **extra)
        if not self._finite.skips:
            return updates, new_state
        is_finite = all_finite(reduced)
        zeros = jax.tree.map(
            lambda leaf: jnp.zeros_like(leaf) if is_numeric(leaf) else leaf, updates
        )
        return jax.tree.map(
            lambda new, old: jnp.where(is_finite, new, old) if new is not old else new,
            (updates, new_state),
            (zeros, state),
        )

    def sync_hosts(self, params: Any, state: Any) -> tuple[Any, Any]:
        return params, state

    def _shared(self, extra: dict[str, Any]) -> dict[str, Any]:
        """A line search or a plateau must see the same loss on every rank."""
        shares: dict[str, Callable[[Any], Any]] = {
            "value": self._reduce_loss,
            "grad": self._reduce,
            "value_fn": self._share_loss,
            "grad_fn": self._share_gradient,
            "obj_fn": self._share_curvature,
        }
        for key, share in shares.items():
            if extra.get(key) is not None:
                extra[key] = share(extra[key])
        return extra

    def _reduce(self, tree: Any, check: Rider | None = None) -> Any:
        """Functions, and the placeholders for the gradients of integers, stay as they are."""
        numbers = jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, tree)
        reduced = apply_to_leaves(self._rule.call(None), numbers, self._rule.compression, check)
        return jax.tree.map(lambda own, new: own if new is None else new, tree, reduced)

    def _reduce_loss(self, loss: Any) -> Any:
        return apply_to_leaves(self._rule.loss_call(None), loss)

    def _share_loss(self, loss_of: Callable[..., Any]) -> Callable[..., Any]:
        """A function with the ranks' reduced loss as its value, and their reduced gradient."""

        @functools.wraps(loss_of)  # optax picks its extra arguments by the signature
        def shared(params: Any, *args: Any, **kwargs: Any) -> Any:
            fixed = jax.lax.stop_gradient(params)
            loss, grads = jax.value_and_grad(loss_of)(fixed, *args, **kwargs)
            zeros = jax.tree.map(jnp.subtract, params, fixed)  # whose derivative is 1
            terms = jax.tree.map(lambda g, zero: (g * zero).sum().real, self._reduce(grads), zeros)
            return sum(jax.tree.leaves(terms), self._reduce_loss(loss))

        return shared

    def _share_gradient(self, gradient_of: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._reduce(gradient_of(*args, **kwargs))

    def _share_curvature(self, loss_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The mean of equal parameters changes no value, but its transpose reduces derivatives."""
        process_set = self._rule.process_set
        mean = Call(ALLREDUCE, None, process_set)
        factor = process_set.size() if self._rule.op == Sum else 1
        return lambda params: factor * loss_of(apply_to_leaves(mean, params))


class _Accumulating:
    def __init__(self, reducing: _Reducing | Rounds, passes: int, average: bool) -> None:
        self._reducing = reducing
        self._passes = passes
        self._divisor = passes if average else 1

    def init(self, params: Any) -> AccumulatingState:
        return AccumulatingState(jnp.int32(0), _zeros(params), self._reducing.init(params))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        sums = jax.tree.map(lambda total, new: total + new.astype(total.dtype), state.sums, updates)
        passes = state.passes + 1

        def step() -> Any:
            grads = jax.tree.map(lambda total: total / self._divisor, sums)
            found, inner = self._reducing.update(grads, state.inner_state, params, **extra)
            found = jax.tree.map(lambda update, total: update.astype(total.dtype), found, sums)
            return found, AccumulatingState(jnp.int32(0), _zeros(sums), inner)

        def wait() -> Any:
            return _zeros(sums), AccumulatingState(passes, sums, state.inner_state)

        return choose(passes >= self._passes, step, wait)

    def sync_hosts(self, params: Any, state: Any) -> tuple[Any, Any]:
        params, inner = self._reducing.sync_hosts(params, state.inner_state)
        return params, state._replace(inner_state=inner)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf) if is_numeric(leaf) else None, tree)


def _by_name(tree: Any) -> dict[str, Any]:
    """The numeric leaves, in their order."""
    pairs = [pair for pair in jax.tree.leaves_with_path(tree) if is_numeric(pair[1])]
    return dict(zip(readable_names(path for path, _ in pairs), (leaf for _, leaf in pairs)))


def all_finite(tree: Any) -> Tensor:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in _by_name(tree).values()], bool).all()


# The checks in eager and in jitted steps, where they ride in the op of the gradients.

_numbers = itertools.count()


class Checker:
    """Its state stays in Python, so an optimizer's own gains nothing to save."""

    def __init__(self, rule: GradientRule) -> None:
        self.delay = 0  # in steps
        self._rule = rule
        self._number = next(_numbers)

    def rider(self, grads: list[str], weights: Mapping[str, Tensor], rate: Tensor = ()) -> Rider:
        """`grads` names the op's tensors. It reads the weights only when a comparison is due."""
        rule = self._rule
        fields = self._number, store_set(rule.process_set), rule.op, rule.predivide, self.delay
        values = [jnp.ravel(jnp.asarray(rate, float)), *read(list(weights.values()))]
        instruction = partial(_reduce_and_check, *fields, grads, list(weights))
        return Rider(instruction, jax.lax.stop_gradient(values))


@ffi.register("jax.gradients")
def _reduce_and_check(
    number: int, ranks: list[int] | None, op: int, predivide: float, delay: int,
    grads: list[str], names: list[str], structure: str,
) -> ffi.Handler:  # fmt: skip
    """Each distinct instruction has a handler of its own, and so a check."""
    rule = GradientRule(op, predivide, restore_set(ranks), NoneCompressor, False)
    reducer, call = Reducer(rule, OPERANDS, delay), rule.call(None)._replace(structure=structure)

    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        def measure() -> Replica:
            rate, *values = map(Buffer.view, operands[len(results) :])
            return Replica(list(map(checksum, names, values)), rate.tolist())

        own = Suspects()
        if reducer.finite.is_on:
            sent = (
                (each.dtype, each.address, prod(each.shape)) for each in operands[: len(results)]
            )
            own = names_at(positions_not_finite(sent), grads)
        arrived = reducer.reduce(call, list(map(Operand, operands, results)), measure, own)
        deliver(call.kind, arrived, results)

    return run
