"""The replica check in eager code and in graphs. Its rules are in training/replicas.py.

Its state stays in Python, so a graph gains no variable to initialise or save. A graph asks in each
step whether the check is due, and reads the weights in a branch that runs only then. Calls of
Python are slow, so a step whose sums are as expected makes no second one, and the next step
concludes it. In compiled code calls are quick and branches copy, so every step makes both.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE
from hvdbind.tensorflow import compiled, naming, python_op
from hvdbind.tensorflow.adapter import TENSORFLOW, as_tensorflow_errors
from hvdbind.tensorflow.c_api import Buffer
from hvdbind.tensorflow.tracing import is_compiled
from hvdbind.training.buckets import digest
from hvdbind.training.finite import Suspects
from hvdbind.training.reducer import Reducer, carried_totals, carried_unit
from hvdbind.training.replicas import (
    WIDTH,
    Checksum,
    Replica,
    ReplicaCheck,
    checksum,
    distinct_names,
)
from hvdbind.training.rules import GradientRule

MOST_CHECKS = 1024  # of a program that trains ever different subsets of its variables
_ROUNDING = 1e-6  # of a reduced number, as Horovod's scale factors are float32

Rates = Callable[[], Sequence[Any]]
"""Gives the learning rates, as numbers, tensors or variables."""

_numbers = itertools.count(1)


class Checker(NamedTuple):
    """Who checks. It has one check for each list of variables that it reduces."""

    number: int
    delay: int = 0  # in steps

    @classmethod
    def new(cls) -> Checker:
        return cls(next(_numbers))


OF_TAPES = Checker(0)  # one for all, as programs make a new tape in every step


class Subject(NamedTuple):
    """What one step compares."""

    checker: Checker
    variables: Sequence[Any]
    values: Sequence[Any]  # the variables themselves, unless they have taken local steps
    rates: Rates

    def trained(self) -> tuple[list[str], list[Tensor]]:
        """Names and values. Others, such as a batch norm's averages, may differ between ranks."""
        pairs = [pair for pair in zip(self.variables, self.values) if pair[0].trainable]
        names = distinct_names([getattr(v, "path", None) or v.name for v, _ in pairs])
        return names, [tf.convert_to_tensor(value) for _, value in pairs]

    def rate_vector(self) -> Tensor:
        rates = (tf.cast(tf.convert_to_tensor(rate), tf.float64) for rate in self.rates())
        return tf.concat([tf.zeros([0], tf.float64), *(tf.reshape(r, [-1]) for r in rates)], 0)


class _Known(NamedTuple):
    key: str  # for graphs
    reducer: Reducer  # for eager code
    references: list[weakref.ref[Any]]


_known: dict[tuple[object, ...], _Known] = {}


def _find(subject: Subject, rule: GradientRule) -> _Known:
    """By the identity of the variables, for as long as all of them live."""
    identity = subject.checker.number, id(rule.process_set), *map(id, subject.variables)
    if (found := _known.get(identity)) is None:
        if len(_known) >= MOST_CHECKS:
            _known.clear()
        forget = partial(_known.pop, identity)
        found = _known[identity] = _Known(
            f"{digest([variable.name for variable in subject.variables])}.{next(_numbers)}",
            Reducer(rule, TENSORFLOW, subject.checker.delay),
            [weakref.ref(variable, forget) for variable in subject.variables],
        )
    return found


def agree_eagerly(
    rule: GradientRule, forms: Sequence[int], subject: Subject, look: Callable[[], Suspects]
) -> list[int]:
    """Returns the forms in which all ranks reduce the gradients, and makes the checks."""

    def measure() -> Replica:
        return Replica(list(map(checksum, *subject.trained())), subject.rate_vector().numpy())

    with as_tensorflow_errors():
        reducer = _find(subject, rule).reducer
        return reducer.agree(None, forms, measure, look() if reducer.finite.is_on else Suspects())


class _Node(NamedTuple):
    """What the ops of a graph's check hold, which is all that another process needs to run them."""

    key: str
    name: str  # alike on all ranks
    ranks: list[int] | None
    op: int
    delay: int


class GraphCheck:
    """Builds one step's check: `contribute`, then the caller's Sum or Average, then `conclude`."""

    def __init__(self, rule: GradientRule, subject: Subject, grads: Sequence[Tensor]) -> None:
        self._rule = rule
        self._subject = subject
        self._in_xla = compiled.is_on()
        self._is_off = settings.check_replicas() == "off" or (is_compiled() and not self._in_xla)
        if self._is_off:
            return
        name = naming.graph_name(Call(ALLREDUCE, "replicas", rule.process_set), None)
        key, ranks = _find(subject, rule).key, store_set(rule.process_set)
        if naming.has_program_order():
            self._tokens, grads = [naming.token("replicas", name, repr(ranks))], ()
        else:  # one run may hold several checks of the same variables, such as one for each tower
            self._tokens, key = [], f"{key}.{name}"
        self._after = grads
        self._node = _Node(key, name, ranks, rule.op, subject.checker.delay)

    def contribute(self) -> Tensor:
        if self._is_off:
            idle = ReplicaCheck(
                self._rule.process_set, delay=int(is_compiled() and not self._in_xla)
            )
            return _unfoldable(tf.constant(idle.contribute(partial(Replica, ())), tf.float64))
        if self._in_xla:
            return self._measure()[:WIDTH]
        with tf.control_dependencies(self._after):
            numbers = self._call(_contribute_unless_due)
        is_due = tf.equal(tf.size(numbers), 0)
        rows = tf.reshape(tf.cond(is_due, self._measure, lambda: numbers), [2, WIDTH])
        own, self._expected = tf.unstack(rows)
        return own

    def _measure(self) -> Tensor:
        names, values = self._subject.trained()
        tensors = [self._subject.rate_vector(), *values]
        return self._call(_contribute, names, tensors=tensors, length=2 * WIDTH)

    def conclude(self, reduced: Tensor) -> list[Tensor]:
        """Returns what the step must wait for."""
        if self._is_off:
            return []
        concluding = partial(self._call, _conclude, tensors=[reduced])
        if self._in_xla:
            return [concluding()]
        expected = self._expected
        surprising = tf.reduce_any(abs(reduced - expected) > _ROUNDING * expected)
        return [tf.cond(surprising, concluding, lambda: tf.zeros([0], tf.float64))]

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Tensor:
        return python_op.call(function, self._node, *arguments, tokens=self._tokens, **options)


def _unfoldable(constant: Tensor) -> Tensor:
    """TensorFlow would run Horovod's op on a constant once, whenever this rank traces."""
    if engine_name() != "horovod":
        return constant
    return constant + tf.cast(tf.random.uniform([], 0, 1, tf.int32, seed=1), constant.dtype)


class _Running(Reducer):
    """The state behind a graph's ops. It is made when one first runs."""

    def __init__(self, node: _Node) -> None:
        rule = GradientRule(node.op, 1, restore_set(node.ranks), NoneCompressor, False)
        super().__init__(rule, TENSORFLOW, node.delay)
        self.measured = False  # in this step, which may then have a difference to explain
        self.expected_totals: list[int] = []  # of a step that has not been concluded

    def conclude_last_step(self) -> None:
        totals, self.expected_totals = self.expected_totals, []
        if totals:
            self.check.conclude(totals, list)


_running: dict[str, _Running] = {}


def _state_of(node: _Node) -> _Running:
    return _running.get(node.key) or _running.setdefault(node.key, _Running(node))


@python_op.register("replicas.contribute_unless_due")
def _contribute_unless_due(inputs: list[Buffer], node: list[Any]) -> list[float]:
    """The numbers, and then what they reduce to if every member sends the same."""
    state = _state_of(_Node(*node))
    state.conclude_last_step()
    state.measured = state.check.is_due()
    if state.measured:
        return []
    own = state.check.contribute(partial(Replica, ()))
    size, unit = state.rule.process_set.size() or 1, carried_unit(state.rule)
    state.expected_totals = [number * size for number in own]
    return [*own, *(total * unit for total in state.expected_totals)]


@python_op.register("replicas.contribute")
def _contribute(inputs: list[Buffer], node: list[Any], names: list[str]) -> list[int]:
    def measure() -> Replica:
        rates, *values = (buffer.view() for buffer in inputs)
        return Replica(list(map(lasting_checksum, names, values)), rates.tolist())

    def lasting_checksum(name: str, values: Any) -> Checksum:
        """The buffers are gone when the step concludes, so only a suspect's values are copied."""
        if state.check.needs_values:
            return checksum(name, values.copy())
        return checksum(name, values)._replace(read=None)

    state = _state_of(_Node(*node))
    state.conclude_last_step()
    own = state.check.contribute(measure)
    return own + [-1] * WIDTH  # which no sum equals, so this step concludes


@python_op.register("replicas.conclude", may_block=lambda node: _state_of(_Node(*node)).measured)
def _conclude(inputs: list[Buffer], fields: list[Any]) -> list[int]:
    node = _Node(*fields)
    state = _state_of(node)
    state.expected_totals = []
    state.conclude(node.name, carried_totals(state.rule, inputs[0].view().tolist()))
    return []
