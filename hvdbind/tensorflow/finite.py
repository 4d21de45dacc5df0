"""TensorFlow's side of the check for values that are not finite, whose rules are in training/.

A graph looks at the sum of each gradient, which is finite only if all of its values are. It calls
Python only in a step that has found one, except in compiled code, where a branch costs more.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.common.collectives import Call
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.tensorflow import compiled, naming, python_op
from hvdbind.tensorflow.adapter import TENSORFLOW
from hvdbind.tensorflow.c_api import Buffer
from hvdbind.tensorflow.compression import FP16Compressor
from hvdbind.tensorflow.reductions import is_sparse
from hvdbind.tensorflow.tracing import is_compiled
from hvdbind.training.finite import OFF, FiniteCheck, Suspects, names_at, positions_not_finite
from hvdbind.training.reducer import Reducer
from hvdbind.training.replicas import distinct_names
from hvdbind.training.rules import GradientRule


def _as_sent(grads: Sequence[Any], compression: Any) -> dict[int, Tensor]:
    """The values of those that could be infinite, by position. Only float16 overflows sooner."""
    sent = {}
    for position, grad in enumerate(grads):
        if grad is not None:
            values = tf.convert_to_tensor(grad.values if is_sparse(grad) else grad)
            if compression is FP16Compressor and not is_sparse(grad):
                values = compression.compress(values)[0]
            if values.dtype.is_floating or values.dtype.is_complex:
                sent[position] = values
    return sent


def _are_finite(tensors: Sequence[Tensor]) -> Tensor:
    sums = [tf.reduce_sum(tf.cast(t, tf.float32) if t.dtype.size == 2 else t) for t in tensors]
    if {total.dtype for total in sums} != {tf.float32}:
        sums = [tf.cast(tf.abs(total), tf.float64) for total in sums]
    return tf.math.is_finite(tf.stack(sums) if sums else tf.zeros([0]))


def all_finite(grads: Sequence[Any]) -> Tensor:
    return tf.reduce_all(_are_finite(list(_as_sent(grads, NoneCompressor).values())))


def _names_of(sources: Sequence[Any]) -> list[str]:
    """A tape's sources may be plain tensors."""
    return distinct_names(
        [
            (getattr(each, "path", None) or each.name) if hasattr(each, "assign") else "a tensor"
            for each in sources
        ]
    )


def eager_suspects(grads: Sequence[Any], sources: Sequence[Any], compression: Any) -> Suspects:
    sent = _as_sent(grads, compression)
    if all("CPU" in tensor.device for tensor in sent.values()):
        arrays = list(map(TENSORFLOW.stage, sent.values()))
        found = positions_not_finite(
            (tensor.dtype.name, _native.array_address(array), array.size)
            for tensor, array in zip(sent.values(), arrays)
        )
    else:
        found = np.flatnonzero(~_are_finite(list(sent.values())).numpy()).tolist()
    return names_at(np.array(list(sent))[found], _names_of(sources)) if found else Suspects()


class GraphWatch:
    """`contribute` gives a number for the step's status, and `conclude` takes that once reduced."""

    def __init__(self, rule: GradientRule, grads: Sequence[Any], sources: Sequence[Any]) -> None:
        self._rule, self._mode = rule, settings.check_finite()
        self._is_off = self._mode == OFF or (is_compiled() and not compiled.is_on())
        if not self._is_off:
            sent, names = _as_sent(grads, rule.compression), _names_of(sources)
            self._names = [names[position] for position in sent]
            self._are_finite = _are_finite(list(sent.values()))

    def contribute(self) -> Tensor:
        if self._is_off:
            return tf.zeros([1], tf.float64)
        return tf.cast([~tf.reduce_all(self._are_finite)], tf.float64)

    def conclude(self, reduced: Tensor) -> list[Tensor]:
        """Returns what the step must wait for."""
        if self._is_off:
            return []
        process_set = self._rule.process_set
        name = naming.graph_name(Call(ALLREDUCE, "finite", process_set), None)
        ranks, tensors = store_set(process_set), [reduced, self._are_finite]
        # Two optimizers of one step share the name, so they take turns.
        tokens = [naming.token("finite", name, repr(ranks))] if naming.has_program_order() else []
        arguments = name, ranks, self._mode, self._names
        call = partial(python_op.call, _conclude, *arguments, tensors=tensors, tokens=tokens)
        return [call() if compiled.is_on() else tf.cond(reduced[0] > 0, call, lambda: reduced[:0])]


@cache
def _reducer_for(ranks: tuple[int, ...] | None, mode: str, names: tuple[str, ...]) -> Reducer:
    """All graphs that train the same variables share their one warning."""
    process_set = restore_set(None if ranks is None else list(ranks))
    reducer = Reducer(GradientRule(Sum, 1, process_set, NoneCompressor, False), TENSORFLOW)
    reducer.finite = FiniteCheck(process_set, mode)
    return reducer


@python_op.register("finite.conclude", may_block=lambda *_: True)
def _conclude(
    inputs: list[Buffer], name: str, ranks: list[int] | None, mode: str, names: list[str]
) -> list[int]:
    if inputs[0].view()[0] > 0:
        reducer = _reducer_for(None if ranks is None else tuple(ranks), mode, tuple(names))
        own = names_at(np.flatnonzero(~inputs[1].view()), names)
        reducer.finite.conclude(own, reducer.adder(name))
    return []
