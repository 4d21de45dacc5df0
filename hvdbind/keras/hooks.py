"""The changes to Keras itself. Each leaves a model alone unless it has our optimizer or callbacks.

They are needed because Keras wraps our optimizer, turns XLA on and copies models without asking it,
and because a callback cannot see the others.
"""

from __future__ import annotations

import functools
from itertools import chain
from typing import Any

from hvdbind.common.validation import warn_caller
from hvdbind.keras import copies, fit, loaded
from hvdbind.keras.distribution import (
    distribution_of,
    distributions_of,
    is_keras_3,
)
from hvdbind.keras.library import support_for
from hvdbind.keras.variables import steps_per_execution
from hvdbind.keras.wrapping import Method, applying


@functools.cache
def adapt_keras(keras: Any) -> None:
    scalers = [keras.mixed_precision.LossScaleOptimizer]
    if not is_keras_3(scalers[0]):  # there it is a factory, with a subclass for each optimizer API
        scalers = scalers[0].__subclasses__()
    for scaler in scalers:
        for name, method in applying(scaler, support_for(keras)).items():
            setattr(scaler, name, method)
    if keras.backend.backend() == "jax":
        scalers[0].stateless_apply = _stateless(keras, scalers[0].stateless_apply)
    model = keras.Model
    model.make_train_function = _preparing(model.make_train_function, support_for(keras))
    if keras.backend.backend() == "tensorflow" and hasattr(model, "_make_function"):
        model._make_function = _compiling_if_possible(model._make_function)
    if keras.backend.backend() == "tensorflow":
        from hvdbind.tensorflow import sync_batch_norm  # which imports TensorFlow

        sync_batch_norm.honour_synchronized(keras.layers.BatchNormalization)
        model.make_train_function = _synchronizing(
            model.make_train_function, sync_batch_norm.SynchronizedStep
        )
    callbacks = keras.callbacks.CallbackList
    callbacks.on_train_begin = _arranging(callbacks.on_train_begin)
    loaded.mark_saved_models(keras)
    copies.keep_distributed(keras)


def _arranging(own: Method) -> Method:
    @functools.wraps(own)
    def on_train_begin(self: Any, logs: Any = None) -> None:
        fit.arrange(self)
        own(self, logs)

    return on_train_begin


def _synchronizing(own: Method, synchronized: Method) -> Method:
    @functools.wraps(own)
    def make_train_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.train_function
        result = own(self, *args, **kwargs)
        if self.train_function is before or not (distributions := distributions_of(self)):
            return result
        process_set = distributions[0].options.rule.process_set
        self.train_function = synchronized(self.train_function, process_set)
        return result and self.train_function  # only Keras 2 returns it

    return make_train_function


def _stateless(keras: Any, own: Method) -> Method:
    """This form of a LossScaleOptimizer looks for overflows before it calls any `apply`."""

    @functools.wraps(own)
    def stateless_apply(
        self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if not (self.built and (distribution := distribution_of(self))):
            return own(self, optimizer_variables, grads, trainable_variables)
        groups = self._trainable_variables, self.variables

        def assign(*values: Any) -> None:
            for variable, value in zip(chain(*groups), chain(*values)):
                variable.assign(value)

        def apply(reduced: Any) -> None:
            assign(*own(self, optimizer_variables, reduced, trainable_variables))

        with keras.StatelessScope() as scope:
            assign(trainable_variables, optimizer_variables)
            distribution.apply(self, grads, groups[0], apply)
        return tuple(list(map(scope.get_current_value, group)) for group in groups)

    return stateless_apply


def _preparing(own: Method, support: Any) -> Method:
    @functools.wraps(own)
    def make_train_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        copies.resume(self)
        distribution = distribution_of(getattr(self, "optimizer", None))
        if not distribution:
            loaded.refuse_training_alone(self)
            _refuse_scaling_before_reducing(getattr(self, "optimizer", None))
        if distribution and self not in distribution.models:
            distribution.models.add(self)
            self.train_function = None  # one that was traced before the wrapping would train alone
        if distribution and self.train_function is None:
            # A callback cannot broadcast before the end of the first execution.
            distribution.steps.delay_check(steps_per_execution(self) - 1)
        if _compiles_collectives(self) and (cause := support.jit_obstacle(self)):
            _turn_jit_off(self, cause)
        return own(self, *args, **kwargs)

    return make_train_function


def _refuse_scaling_before_reducing(optimizer: Any) -> None:
    parts = getattr(getattr(optimizer, "inner_optimizer", None), "optimizers", ())
    if any(map(distribution_of, parts)):
        raise ValueError(
            "With loss scaling, a rank that overflows would skip the optimizers within a "
            "MultiOptimizer while the others wait for it. Give the MultiOptimizer itself to "
            "DistributedOptimizer, and not its parts."
        )


def _compiles_collectives(model: Any) -> bool:
    distribution = distribution_of(getattr(model, "optimizer", None))
    return bool(distribution and model.jit_compile and distribution.options.rule.may_be_shared())


def _compiling_if_possible(own: Method) -> Method:
    @functools.wraps(own)
    def make_function(self: Any, step_function: Method) -> Any:
        if self.run_eagerly or not _compiles_collectives(self):
            return own(self, step_function)
        from hvdbind.keras.on_tensorflow import compiled_if_possible  # which imports TensorFlow

        step = compiled_if_possible(step_function, functools.partial(_turn_jit_off, self))
        self.jit_compile = False  # for the function around ours
        function = own(self, step)
        self.jit_compile = True
        return function

    return make_function


def _turn_jit_off(model: Any, cause: str) -> None:
    model.jit_compile = False
    _warn_once(cause)


@functools.cache
def _warn_once(cause: str) -> None:
    warn_caller(
        f"hvdbind has turned jit_compile off: {cause}. "
        "Pass jit_compile=False to compile() to silence this."
    )
