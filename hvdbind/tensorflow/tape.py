"""Gradient tapes that reduce what they compute."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Average
from hvdbind.tensorflow.compression import Compression
from hvdbind.tensorflow.reducer import Reducer
from hvdbind.tensorflow.replicas import OF_TAPES
from hvdbind.training.rules import GradientRule, Options, resolve_groups, weights_of


class _DistributedTape(tf.GradientTape):
    """Shares all of the original's state, so either may record. The original stays local."""

    __slots__ = ("_original", "_reducer", "process_set")

    def __init__(self, original: Any, reducer: Reducer) -> None:
        self.__dict__ = original.__dict__  # type: ignore[misc]
        self._original = original
        self._reducer = reducer
        self.process_set = reducer.rule.process_set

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
        reduced = self._reducer.reduce(tf.nest.flatten(grads), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(grads, reduced)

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

    The other arguments are those of `DistributedOptimizer`. Raises TypeError for something else
    than a tf.GradientTape, and ValueError for arguments that do not fit together.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, not {type(gradtape).__name__}.")
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, sparse_as_dense)
    groups, devices = resolve_groups(num_groups, groups), (device_dense, device_sparse)
    options = Options(rule.check(), groups, devices, scale_local_gradients)
    return _DistributedTape(gradtape, Reducer(options, OF_TAPES))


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
