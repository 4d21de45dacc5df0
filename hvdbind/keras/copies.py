"""Keeps the optimizer of a copied, cloned or pickled model distributed.

Keras copies by saving and loading, which gives a plain optimizer. So a copy also gets a recipe for
wrapping it again. That is plain bytes in an attribute, and a pickle still opens without hvdbind.
"""

from __future__ import annotations

import functools
import operator
import pickle
from typing import Any

import cloudpickle

from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.keras.distribution import distribution_of, is_keras_3
from hvdbind.keras.wrapping import Method, wrap
from hvdbind.training.rules import GradientRule, Options

_RECIPE = "_hvdbind_recipe"


def _parts(owner: Any) -> tuple[Any, list[Any]]:
    """The optimizer and the weights of a model, or an optimizer that is copied by itself."""
    if hasattr(owner, "apply_gradients"):
        return owner, []
    return getattr(owner, "optimizer", None), list(owner.weights) if owner.built else []


def _recipe_of(owner: Any) -> bytes | None:
    resume(owner)
    if not (distribution := distribution_of(getattr(owner, "optimizer", owner))):
        return None
    indices = {id(weight): index for index, weight in enumerate(_parts(owner)[1])}
    options, groups = distribution.options, distribution.options.groups
    if isinstance(groups, list):
        groups = [[indices[id(v)] for v in group if id(v) in indices] for group in groups]
    rule = {**options.rule._asdict(), "process_set": store_set(options.rule.process_set)}
    local = [indices.get(id(variable)) for variable in distribution.local_variables]
    local += [None] * distribution.lost_local_variables
    return bytes(cloudpickle.dumps(({**options._asdict(), "rule": rule, "groups": groups}, local)))


def _follow(owner: Any, recipe: bytes | None) -> None:
    if not recipe:
        return
    optimizer, weights = _parts(owner)
    if optimizer is None or distribution_of(optimizer):
        return
    fields, local = pickle.loads(recipe)
    rule, groups = GradientRule(**fields["rule"]), fields["groups"]
    rule = rule._replace(process_set=restore_set(fields["rule"]["process_set"]))
    if isinstance(groups, list):
        groups = [[weights[index] for index in group if index < len(weights)] for group in groups]
    distribution = wrap(optimizer, Options(**{**fields, "rule": rule, "groups": groups}))
    found = [weights[index] for index in local if index is not None and index < len(weights)]
    for variable in found:
        distribution.add_local(variable)
    distribution.lost_local_variables = len(found) < len(local)


def resume(owner: Any) -> None:
    """Follows a recipe that a pickle has left in an attribute."""
    for holder in (owner, getattr(owner, "optimizer", None)):
        _follow(owner, getattr(holder, "__dict__", {}).pop(_RECIPE, None))


@functools.cache
def keep_distributed(keras: Any) -> None:
    model = keras.Model
    if is_keras_3(keras.optimizers.Optimizer):
        for base in (model, keras.optimizers.Optimizer):
            if base.__reduce__ is not object.__reduce__:  # the first releases copy the attributes
                base.__reduce__ = _reducing_with_state(base.__reduce__)
                base.__setstate__ = _setting_state(getattr(base, "__setstate__", None))
    else:
        model.__reduce__ = _reducing_with_attribute(model.__reduce__)
        model.__deepcopy__ = _deep_copying(model.__deepcopy__)
    model.get_compile_config = _getting_config(model.get_compile_config)
    model.compile_from_config = _compiling(model.compile_from_config)


def _reducing_with_state(own: Method) -> Method:
    @functools.wraps(own)
    def reduce(self: Any) -> Any:
        if not (recipe := _recipe_of(self)):
            return own(self)
        load, arguments = own(self)
        base = getattr(self, "_hvdbind_base", type(self))  # a pickle cannot name our subclass
        return getattr(base, load.__name__), arguments, {_RECIPE: recipe}

    return reduce


def _setting_state(own: Method | None) -> Method:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        if _RECIPE in state:
            _follow(self, state[_RECIPE])
        elif own:
            own(self, state)
        else:
            vars(self).update(state)

    return set_state


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Method, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _reducing_with_attribute(own: Method) -> Method:
    """Keras 2 would take a state for all of the model's attributes."""

    @functools.wraps(own)
    def reduce(self: Any) -> Any:
        if not (self.built and (recipe := _recipe_of(self))):
            return own(self)
        load, arguments = own(self)
        model = _Call(load, *arguments)
        marking = _Call(setattr, _Call(getattr, model, "optimizer"), _RECIPE, recipe)
        return operator.getitem, ((model, marking), 0)

    return reduce


def _deep_copying(own: Method) -> Method:
    @functools.wraps(own)
    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        copied = own(self, memo)
        _follow(copied, _recipe_of(self))
        return copied

    return deep_copy


class _CompileConfig(dict[str, Any]):
    """`clone_model` passes it on as it is. A file gets only its items."""

    model: Any

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _getting_config(own: Method) -> Method:
    @functools.wraps(own)
    def get_compile_config(self: Any) -> Any:
        config = own(self)
        if config and distribution_of(getattr(self, "optimizer", None)):
            config = _CompileConfig(config)
            config.model = self
        return config

    return get_compile_config


def _compiling(own: Method) -> Method:
    @functools.wraps(own)
    def compile_from_config(self: Any, config: Any) -> None:
        own(self, config)
        if isinstance(config, _CompileConfig):
            _follow(self, _recipe_of(config.model))

    return compile_from_config
