"""What Keras needs of the TensorFlow binding. on_torch.py and on_jax.py have the same names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable

import tensorflow as tf

import hvdbind.tensorflow as hvd
from hvdbind.contract.framework import Tensor
from hvdbind.keras.distribution import is_keras_3
from hvdbind.tensorflow import compiled
from hvdbind.tensorflow.accumulation import Accumulator, either
from hvdbind.tensorflow.finite import all_finite
from hvdbind.tensorflow.hosts import HostLink
from hvdbind.tensorflow.naming import has_program_order
from hvdbind.tensorflow.once import Once
from hvdbind.tensorflow.reducer import Reduce, Reducer
from hvdbind.tensorflow.replicas import Checker, Rates
from hvdbind.tensorflow.tracing import as_if_called_directly, as_written
from hvdbind.training.rules import Options

__all__ = [
    "OPTIMIZER_METHODS",
    "HostLink",
    "Steps",
    "as_tensor",
    "broadcast_variables",
    "evaluate",
    "hvd",
    "jit_obstacle",
    "when",
    "wrap_method",
]

Method = Callable[..., Any]


def wrap_method(wrapping: Callable[[Method], Method], own: Method) -> Method:
    """AutoGraph must leave our wrapper alone, and still convert a method that the program wrote."""
    return as_written(wrapping(as_if_called_directly(own)))


class Steps:
    """As in Horovod, reductions go through two methods of the optimizer that clients replace."""

    def __init__(self, options: Options) -> None:
        self._reducer = Reducer(options, Checker.new())
        self._accumulator = Accumulator(self._reducer, options)
        self._once = Once(self._reducer)
        self._passes = options.passes
        self._rates_of_step: Rates | None = None  # while the optimizer applies gradients
        self.local = self._reducer.local

    def delay_check(self, steps: int) -> None:
        self._reducer.checker = self._reducer.checker._replace(delay=steps)

    def reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        with self._step_of(optimizer) as reduce:
            return self._once.reduce(grads, variables, reduce)

    def reduce_early(
        self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]
    ) -> list[Any]:
        return list(optimizer._allreduce(list(grads), list(variables)))

    def accumulate(
        self,
        optimizer: Any,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        with self._step_of(optimizer) as reduce:
            own = self._once.as_local(grads, variables)
            sums, due = self._accumulator.add(own, variables, reduce)
        return either(due, lambda: apply(sums), skip)

    def if_finite(
        self, optimizer: Any, grads: list[Any], variables: Sequence[Any], apply: Callable[[], Any]
    ) -> Any:
        return either(all_finite(grads), apply, list)

    @contextmanager
    def _step_of(self, optimizer: Any) -> Iterator[Reduce]:
        wrapped = optimizer if "_hvdbind" in vars(optimizer) else optimizer.inner_optimizer
        self._rates_of_step = _rates(optimizer)
        try:
            yield wrapped._allreduce
        finally:
            self._rates_of_step = None

    def allreduce(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        reduce = partial(self._reducer.reduce, shared=optimizer._allreduce_grads)
        if self._rates_of_step:
            return reduce(grads, variables)
        if self._passes > 1:  # they are summed and reduced when they are applied
            return grads
        return self._reducer.reduce_early(grads, variables, reduce)

    def allreduce_shared(self, optimizer: Any, grads: Any, variables: Any) -> list[Any]:
        rates = self._rates_of_step or _rates(optimizer)
        return self._reducer.reduce_shared(grads, variables, rates)


def _allreduce(optimizer: Any, grads: Any, vars: Any) -> Any:
    """Reduces the gradients, except those of local variables."""
    return optimizer._hvdbind.steps.allreduce(optimizer, list(grads), list(vars))


def _allreduce_grads(
    optimizer: Any, grads: Any, vars: Any = None, use_generic_names: bool = False
) -> Any:
    """Reduces all of the gradients. The names of its ops are always generic."""
    return optimizer._hvdbind.steps.allreduce_shared(optimizer, grads, vars)


OPTIMIZER_METHODS = {"_allreduce": _allreduce, "_allreduce_grads": _allreduce_grads}


def when(condition: Tensor, action: Callable[[], None], state: list[Any]) -> None:
    """`state` has the variables that the action may assign to, which only JAX must know."""
    either(condition, action, list)


def _rates(optimizer: Any) -> Rates:
    """A graph reads them at once, as the reducer asks from within a branch."""
    if tf.executing_eagerly():
        return lambda: _read_rates(optimizer)
    rates = _read_rates(optimizer)
    return lambda: rates


def _read_rates(optimizer: Any) -> list[Any]:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_keras_3(optimizer):
        rate = getattr(optimizer, "learning_rate", None)
    elif not hasattr(optimizer, "_hyper"):
        rate = getattr(optimizer, "_learning_rate", None)
    elif has_program_order():
        # Keras 2's older optimizers make their variables in the first step, under this scope.
        with tf.init_scope(), tf.name_scope(optimizer._name):
            _ = optimizer.iterations
            optimizer._create_hypers()
        rate = optimizer._hyper.get("learning_rate")
    else:  # in TF1, making them early would change their names in checkpoints
        rate = None
    if callable(rate):
        is_schedule = hasattr(rate, "get_config")
        return [as_if_called_directly(rate.__call__)(optimizer.iterations)] if is_schedule else []
    return [] if rate is None else [rate]


def jit_obstacle(model: Any) -> str | None:
    """Why none of this model's steps can stay compiled, whatever it holds."""
    if not hasattr(model, "_make_function"):
        return compiled.obstacle() or "this Keras is too old to compile a step that has collectives"
    return compiled.obstacle()


def as_tensor(value: Any) -> Tensor:
    return tf.convert_to_tensor(value)


def evaluate(result: Tensor) -> Any:
    """In TF1, Keras's functions give values and not nodes."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def broadcast_variables(variables: Sequence[Any], root_rank: int, device: str) -> None:
    with tf.device(device):
        evaluate(hvd.broadcast_variables(variables, root_rank))


# Keeps a step of Keras 3 on TensorFlow compiled, unless it holds what XLA cannot express.
#
# Only a trace shows that. So Keras gets an uncompiled function, which calls the compiled step if
# that works. The ranks need not agree, as a compiled step pairs with an uncompiled one.

Step = Callable[[Any], Any]

_TRIAL_SIZE = 8  # for a dimension that is known only when the step runs


def compiled_if_possible(step: Step, turn_off: Callable[[str], None]) -> Step:
    """`turn_off` hears the cause when the step must run uncompiled."""
    function = tf.function(as_written(step), jit_compile=True, reduce_retracing=True)
    causes: list[str] = []

    @as_written
    def choose(data: Any) -> Any:
        if not causes:
            with compiled.collecting_obstacles() as found:
                trace = function.get_concrete_function(data)
            causes.extend(found or _compile(trace))
        if not causes:
            return trace(data)
        turn_off(causes[0])
        return step(data)

    return choose


def _compile(trace: Any) -> list[str]:
    """Has XLA translate the step without running it, and returns its objection."""
    (signature,), _ = trace.structured_input_signature
    leaves = tf.nest.flatten(signature, expand_composites=True)

    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        values = [next(given) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        return trace(tf.nest.pack_sequence_as(signature, values, expand_composites=True))

    try:
        specs = [
            tf.TensorSpec([size or _TRIAL_SIZE for size in leaf.shape], leaf.dtype)
            for leaf in leaves
            if isinstance(leaf, tf.TensorSpec)
        ]
        with tf.init_scope():
            function = tf.function(call, jit_compile=True, autograph=False)
            function.experimental_get_compiler_ir(*specs)("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        return [f"XLA cannot compile the step ({str(error).splitlines()[0][:300]})"]
    return []
