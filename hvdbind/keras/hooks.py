"""Where hvdbind steps into Keras's classes.

Two changes are to Keras itself, since `compile` wraps our optimizer and turns XLA on without asking
it. Both leave a model alone unless its optimizer is distributed.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable

from hvdbind.keras.distribution import distribution_of

Method = Callable[..., Any]


@functools.cache
def distributed_subclass(base: Any) -> type:
    """It passes for its base, so that a saved model loads where hvdbind is not installed."""
    members: dict[str, Any] = {"register_local_var": _register_local_var, **_applying(base)}
    if not _is_keras_3(base):
        members["minimize"] = _minimizing(base.minimize)
        members.update({n: _computing(getattr(base, n), n) for n in _COMPUTING if hasattr(base, n)})
    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), {**members, **identity})


@functools.cache
def adapt_keras(keras: Any) -> None:
    scalers = [keras.mixed_precision.LossScaleOptimizer]
    if not _is_keras_3(scalers[0]):  # there it is a factory, with a subclass for each optimizer API
        scalers = scalers[0].__subclasses__()
    for scaler in scalers:
        for name, method in _applying(scaler).items():
            setattr(scaler, name, method)
    keras.Model.make_train_function = _without_jit(keras.Model.make_train_function)


def _is_keras_3(optimizer_class: type) -> bool:
    return hasattr(optimizer_class, "stateless_apply")


def _register_local_var(self: Any, var: Any) -> None:
    """Keeps a variable's gradient on this rank."""
    self._hvdbind.steps.local.add(var)


def _applying(base: Any) -> dict[str, Method]:
    """The one method that all gradients pass through before they are checked or clipped."""
    name = "apply" if _is_keras_3(base) else "apply_gradients"
    own = getattr(base, name)

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if not (distribution := distribution_of(self)):
            return own(self, grads, trainable_variables)
        variables = (
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        grads, variables = list(grads), list(variables)
        if len(grads) != len(variables):
            return own(self, grads, trainable_variables)  # which has the message for this
        return distribution.apply(self, grads, variables, lambda g: own(self, g, variables))

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        if not (pairs and (distribution := distribution_of(self))):
            return own(self, pairs, *args, **kwargs)
        grads, variables = zip(*pairs)
        return distribution.apply(
            self, grads, variables, lambda g: own(self, list(zip(g, variables)), *args, **kwargs)
        )

    return {name: functools.wraps(own)(apply if name == "apply" else apply_gradients)}


_COMPUTING = ("compute_gradients", "_compute_gradients", "get_gradients")


def _computing(own: Method, name: str) -> Method:
    def get_gradients(self: Any, loss: Any, params: Any) -> Any:
        return self._hvdbind.computed(own(self, loss, params), params)

    def compute_gradients(self: Any, *args: Any, **kwargs: Any) -> Any:
        grads, variables = zip(*own(self, *args, **kwargs))
        return list(zip(self._hvdbind.computed(grads, variables), variables))

    return functools.wraps(own)(get_gradients if name == "get_gradients" else compute_gradients)


def _minimizing(own: Method) -> Method:
    @functools.wraps(own)
    def minimize(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._hvdbind.flag("minimizing"):
            return own(self, *args, **kwargs)

    return minimize


def _without_jit(own: Method) -> Method:
    @functools.wraps(own)
    def make_train_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        distribution = distribution_of(getattr(self, "optimizer", None))
        if distribution and self.jit_compile and distribution.options.rule.is_shared():
            _warn_of_jit()
            self.jit_compile = False
        return own(self, *args, **kwargs)

    return make_train_function


@functools.cache
def _warn_of_jit() -> None:
    warnings.warn(
        "hvdbind has turned jit_compile off: a collective cannot run in a compiled training step. "
        "Pass jit_compile=False to compile() to silence this.",
        stacklevel=4,
    )
