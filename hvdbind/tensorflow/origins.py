"""Where gradients come from: a plain tape, or a reduction that the program asked for.

A program may reduce gradients by a distributed tape or `compute_gradients`, edit them and give them
to an optimizer. This keeps the evidence by which once.py tells those from local ones.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hvdbind.common.recovery import accumulators
from hvdbind.tensorflow.tracing import is_input, is_variable_read


class Origin(enum.Flag):
    UNKNOWN = 0
    LOCAL = enum.auto()  # a plain tape
    REDUCED = enum.auto()
    OUTSIDE = enum.auto()  # an argument, a feed or another op that could bring either


class _Mark(weakref.ref):  # type: ignore[type-arg]
    origin: Origin


_marks: dict[int, _Mark] = {}  # by the tensor's identity
_reducing_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


def _tensor_of(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def mark(grads: Iterable[Any], origin: Origin) -> None:
    for tensor in map(_tensor_of, grads):
        if isinstance(tensor, tf.Tensor):
            found = _marks[id(tensor)] = _Mark(tensor, functools.partial(_marks.pop, id(tensor)))
            found.origin = origin
            if origin is Origin.REDUCED and tf.is_symbolic_tensor(tensor):
                _reducing_graphs.add(tensor.graph)


def marked(grad: Any) -> Origin:
    """The origin of this very gradient, which an edit loses."""
    found = _marks.get(id(_tensor_of(grad)))
    return found.origin if found else Origin.UNKNOWN


def are_reduced(grads: Sequence[Any]) -> bool:
    present = [grad for grad in grads if grad is not None]
    return bool(present) and all(marked(grad) is Origin.REDUCED for grad in present)


def note_allreduce(values: Sequence[Any], results: Sequence[Any]) -> None:
    """A program may reduce a tape's gradients by hand."""
    for value, result in zip(values, results):
        if marked(value) is Origin.LOCAL:
            mark([result], Origin.REDUCED)
        elif tf.is_symbolic_tensor(_tensor_of(result)):
            mark([result], Origin.OUTSIDE)


class Ancestry:
    """Finds what gradients are computed from. It reads each graph once."""

    def __init__(self) -> None:
        self._of_op: dict[Any, Origin] = {}

    def origin(self, grad: Any, is_doubted: bool = False) -> Origin:
        """Reading a graph is slow, and needless if nothing in it can have been reduced."""
        tensor = _tensor_of(grad)
        if marked(tensor) or not tf.is_symbolic_tensor(tensor):
            return marked(tensor)
        if tensor.op not in self._of_op and (is_doubted or tensor.graph in _reducing_graphs):
            for op in tensor.graph.get_operations():  # each comes after its inputs
                self._of_op[op] = self._inherited(op)
        return self._known(tensor)

    def _known(self, tensor: Any) -> Origin:
        return marked(tensor) or self._of_op.get(tensor.op, Origin.UNKNOWN)

    def _inherited(self, op: Any) -> Origin:
        if is_variable_read(op):
            return Origin.UNKNOWN
        own = Origin.OUTSIDE if is_input(op) else Origin.UNKNOWN
        return functools.reduce(Origin.__or__, map(self._known, op.inputs), own)


@dataclass
class _Counts:
    local: int = 0
    reduced: int = 0


class History:
    """Counts a variable's gradients that the program was given and may yet apply."""

    def __init__(self) -> None:
        self._eager = _Counts()
        self._traced = _Counts()  # their graph may run at any time
        self.stays_local = False  # the last reduction passed it over
        accumulators.add(self)

    @property
    def has_local(self) -> bool:
        return bool(self._eager.local or self._traced.local)

    @property
    def has_reduced(self) -> bool:
        return bool(self._eager.reduced or self._traced.reduced)

    def _counts(self) -> _Counts:
        return self._eager if tf.executing_eagerly() else self._traced

    def note_computed(self) -> None:
        self._counts().local += 1

    def note_local_used(self) -> None:
        counts = self._counts()
        counts.local = max(counts.local - 1, 0)

    def note_reduced(self, stays_local: bool) -> None:
        self.note_local_used()
        self._counts().reduced += 1
        self.stays_local = stays_local

    def note_step(self) -> None:
        """A gradient is applied now, and not merely traced."""
        self._eager = _Counts(0, max(self._eager.reduced - 1, 0))

    def abandon_round(self) -> None:
        self._eager = _Counts()


_histories: dict[int, History] = {}  # by the variable's identity


def history_of(variable: Any) -> History:
    """A variable of Keras 3 has the history of the one that it wraps."""
    if isinstance(inner := getattr(variable, "value", None), tf.Variable):
        variable = inner
    if id(variable) not in _histories:
        _histories[id(variable)] = History()
        weakref.finalize(variable, _histories.pop, id(variable))
    return _histories[id(variable)]


def variables_among(sources: Iterable[Any]) -> list[Any]:
    return [source for source in sources if hasattr(source, "assign")]


@functools.cache
def watch_plain_tapes() -> None:
    """By its value, a local gradient that is alike on all ranks would pass for a reduced one."""
    own = tf.GradientTape.gradient

    @functools.wraps(own)
    def gradient(self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        grads = own(self, target, sources, *args, **kwargs)
        mark(tf.nest.flatten(grads), Origin.LOCAL)
        for variable in variables_among(tf.nest.flatten(sources)):
            history_of(variable).note_computed()
        return grads

    tf.GradientTape.gradient = gradient
