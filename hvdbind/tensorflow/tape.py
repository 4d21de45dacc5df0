"""Gradient tapes that reduce what they compute."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import tensorflow as tf

from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Average
from hvdbind.tensorflow.compression import Compression
from hvdbind.tensorflow.reducer import Reducer
from hvdbind.tensorflow.replicas import OF_TAPES
from hvdbind.training.finite import refuse_skipping
from hvdbind.training.rules import GradientRule, Options, resolve_groups, weights_of


class _DistributedTape:
    """Has the original's state, so either may record. The original stays local.

    As in Horovod, each one has a class of its own, whose base is the original's. Clients replace
    `gradient` on it, and reach the plain one through `super`. So this class only lends its members.
    """

    def __init__(self, original: Any, reducer: Reducer) -> None:
        self._original = original
        self._reducer = reducer
        self.process_set = reducer.rule.process_set

    def __getattr__(self, name: str) -> Any:
        """For the state that a subclass of the program's has added."""
        return getattr(object.__getattribute__(self, "_original"), name)

    def register_local_source(self, source: Any) -> None:
        """Keeps a source's gradient on this rank."""
        self._reducer.local.add(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """`use_generic_names` has no effect: the names of these ops are always generic."""
        grads = self._original.gradient(target, sources, output_gradients, **options)
        reduce = partial(self._reducer.reduce, shared=self._allreduce_grads)
        flat = tf.nest.flatten(grads), tf.nest.flatten(sources)
        return tf.nest.pack_sequence_as(grads, self._reducer.reduce_early(*flat, reduce))

    def _allreduce_grads(
        self, grads: Any, vars: Any = None, use_generic_names: bool = False
    ) -> list[Any]:
        """Reduces all of `grads`. It is private in Horovod, but clients call it."""
        return self._reducer.reduce_shared(grads, vars)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Two lists of (source, gradient)."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients)))
        local = self._reducer.local
        return [p for p in pairs if p[0] in local], [p for p in pairs if p[0] not in local]


def _of_original(name: str) -> property:
    return property(
        lambda tape: getattr(tape._original, name),
        lambda tape, value: setattr(tape._original, name, value),
    )


@cache
def _members() -> dict[str, Any]:
    state = {name: _of_original(name) for name in vars(tf.GradientTape())}
    return {**state, **{name: own for name, own in vars(_DistributedTape).items() if callable(own)}}


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a tape like `gradtape` whose `gradient` is reduced over the ranks.

    On the result, `register_local_source(source)` keeps that source's gradient on its rank, and
    `get_local_and_global_gradients(target, sources)` returns the local and the reduced pairs of
    source and gradient as two lists. `use_generic_names` has no effect on `gradient`, as its ops
    always have generic names.

    The other arguments are those of `DistributedOptimizer`. Raises TypeError for something else
    than a tf.GradientTape, and ValueError for arguments that do not fit together.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, not {type(gradtape).__name__}.")
    refuse_skipping(
        "DistributedGradientTape",
        "Use a plain tape with a DistributedOptimizer, or set it to error.",
    )
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, sparse_as_dense)
    groups, devices = resolve_groups(num_groups, groups), (device_dense, device_sparse)
    options = Options(rule.check(), groups, devices, scale_local_gradients)
    own_class = type(type(gradtape).__name__, (type(gradtape),), _members())
    return own_class(gradtape, Reducer(options, OF_TAPES))


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As `DistributedGradientTape`, but the gradients of `local_layers` stay on their rank."""
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape
