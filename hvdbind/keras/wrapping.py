"""Turns a Keras optimizer into a distributed one, by giving it a subclass of its class."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from hvdbind.contract.errors import HostsUpdatedInterrupt
from hvdbind.keras import hosts
from hvdbind.keras.distribution import Distribution, distribution_of, is_keras_3, outer_of
from hvdbind.keras.library import attached, package_of, support_for
from hvdbind.training.rules import Options

Method = Callable[..., Any]

_COMPUTING = ("compute_gradients", "_compute_gradients", "get_gradients")


def wrap(optimizer: Any, options: Options) -> Distribution:
    base = vars(type(optimizer)).get("_hvdbind_base", type(optimizer))
    optimizer.__class__ = _subclass(base, options, support_for(package_of(optimizer)))
    return _attach(optimizer, options)


def _attach(optimizer: Any, options: Options) -> Distribution:
    distribution = Distribution(support_for(package_of(optimizer)).Steps, options)
    optimizer._hvdbind = distribution
    hosts.attach_outer(optimizer, options)
    optimizer.__module__ = "horovod._keras"
    if (name := _name_of_apply(optimizer)) in vars(optimizer):
        setattr(optimizer, name, vars(optimizer)[name])
    return distribution


def _subclass(base: Any, options: Options, support: Any) -> type:
    """It passes for its base, so that a saved model loads where hvdbind is not installed."""

    @functools.wraps(base.__init__)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        _attach(self, options)  # as in Horovod, `from_config` gives a distributed optimizer

    def set_attribute(self: Any, name: str, value: Any) -> None:
        """A client that replaces the method on the instance need not call ours."""
        if name == _name_of_apply(base) and callable(value):
            reducing = _reducing(name, lambda _, *args, **kwargs: value(*args, **kwargs))
            base.__setattr__(self, name, functools.partial(reducing, self))
        else:
            base.__setattr__(self, name, value)

    members: dict[str, Any] = {
        "__init__": initialise,
        "__setattr__": set_attribute,
        "__repr__": _describe,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_hvdbind_base": base,
        "register_local_var": _register_local_var,
        "sync_hosts": sync_hosts,
        **(hosts.members_for(base) if options.hosts else {}),
        **support.OPTIMIZER_METHODS,
        **applying(base, support),
    }
    if is_keras_3(base):
        members["finalize_variable_values"] = _finalizing(base.finalize_variable_values)
    else:
        members["minimize"] = support.wrap_method(_minimizing, base.minimize)
        for name in filter(functools.partial(hasattr, base), _COMPUTING):
            computing = functools.partial(_computing, name=name)
            members[name] = support.wrap_method(computing, getattr(base, name))
    return type(base.__name__, (base,), members)


def _describe(self: Any) -> str:
    """Clients look for Horovod's name here and in `__module__`, or they wrap it again."""
    return f"<horovod._keras.{type(self).__name__} of hvdbind at {id(self):#x}>"


def _register_local_var(self: Any, var: Any) -> None:
    """Keeps a variable's gradient on this rank."""
    self._hvdbind.add_local(var)


def sync_hosts(self: Any) -> None:
    """Makes the hosts exchange now. Every rank must call it after as many steps."""
    distribution = distribution_of(self)
    if distribution and (outer := outer_of(self)):
        for model in distribution.models:
            attached(package_of(self), model)
        outer.sync_hosts()


def _name_of_apply(optimizer: Any) -> str:
    """The one method that all gradients pass through before they are checked or clipped."""
    return "apply" if is_keras_3(optimizer) else "apply_gradients"


def applying(base: Any, support: Any) -> dict[str, Method]:
    name = _name_of_apply(base)

    def wrapping(own: Method) -> Method:
        return functools.wraps(own)(_reducing(name, own))

    return {name: support.wrap_method(wrapping, getattr(base, name))}


def _reducing(name: str, own: Method) -> Method:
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

    return apply if name == "apply" else apply_gradients


def _computing(own: Method, name: str) -> Method:
    def get_gradients(self: Any, loss: Any, params: Any) -> Any:
        return self._hvdbind.computed(self, own(self, loss, params), params)

    def compute_gradients(self: Any, *args: Any, **kwargs: Any) -> Any:
        grads, variables = zip(*own(self, *args, **kwargs))
        return list(zip(self._hvdbind.computed(self, grads, variables), variables))

    return functools.wraps(own)(get_gradients if name == "get_gradients" else compute_gradients)


def _finalizing(own: Method) -> Method:
    """At the end of `fit`, the weights give way to their moving average."""

    @functools.wraps(own)
    def finalize_variable_values(self: Any, var_list: Any) -> None:
        # On JAX, Keras also does this for a `fit` that is interrupted and will go on, and for one
        # whose step has failed. Reading that step's arrays would hide its error behind another.
        if isinstance(sys.exc_info()[1], HostsUpdatedInterrupt) or any(map(_is_consumed, var_list)):
            return
        average_is_unset = self._hvdbind.options.passes > 1 and not self.iterations.numpy()
        if not average_is_unset:
            own(self, var_list)

    return finalize_variable_values


def _is_consumed(variable: Any) -> bool:
    """On JAX, Keras takes a variable's array out for a step, and the step deletes it."""
    array = getattr(variable, "_value", variable)
    return array is None or bool(hasattr(array, "is_deleted") and array.is_deleted())


def _minimizing(own: Method) -> Method:
    @functools.wraps(own)
    def minimize(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._hvdbind.flag("minimizing"):
            return own(self, *args, **kwargs)

    return minimize
