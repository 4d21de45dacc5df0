"""Every change that hvdbind makes to Keras itself, each with its reason.

None of them touches a model that has neither our optimizer nor our callbacks. A change is a
function that takes Keras's own first, and then that one's arguments.
"""

from __future__ import annotations

import functools
import operator
import sys
from itertools import chain
from typing import Any

from hvdbind.common.validation import warn_caller
from hvdbind.keras import copies, fit, hosts
from hvdbind.keras.distribution import distribution_of, distributions_of, is_keras_3
from hvdbind.keras.library import package_of, support_for
from hvdbind.keras.variables import steps_per_execution
from hvdbind.keras.wrapping import Method, applying, sync_hosts


@functools.cache
def patch_keras(keras: Any) -> None:
    _patch_loss_scaling(keras)
    _patch_training(keras)
    _patch_saving(keras)
    _patch_copying(keras)


def _patch(owner: Any, name: str, change: Method) -> None:
    own = getattr(owner, name)
    setattr(owner, name, functools.wraps(own)(lambda *args, **kwargs: change(own, *args, **kwargs)))


def _patch_loss_scaling(keras: Any) -> None:
    """Keras puts a LossScaleOptimizer around ours, which skips a step that overflows.

    So the scaler must reduce before it looks, or the ranks would not skip alike.
    """
    scaler = keras.mixed_precision.LossScaleOptimizer
    # In Keras 2 it is a factory, with a subclass for each optimizer API.
    for each in [scaler] if is_keras_3(scaler) else scaler.__subclasses__():
        for name, method in applying(each, support_for(keras)).items():
            setattr(each, name, method)
        each.sync_hosts = sync_hosts
    if is_keras_3(scaler):  # whose files hold the inner optimizer's variables too
        _patch(scaler, "save_own_variables", hosts.without_outer)
        _patch(scaler, "load_own_variables", hosts.without_outer)
    if keras.backend.backend() == "jax":
        _patch(scaler, "stateless_apply", _stateless_apply)


def _stateless_apply(
    own: Method, scaler: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    """This form looks for overflows before it calls any `apply`."""
    if not (scaler.built and (distribution := distribution_of(scaler))):
        return own(scaler, optimizer_variables, grads, trainable_variables)
    groups = scaler._trainable_variables, scaler.variables

    def assign(*values: Any) -> None:
        for variable, value in zip(chain(*groups), chain(*values)):
            variable.assign(value)

    def apply(reduced: Any) -> None:
        assign(*own(scaler, optimizer_variables, reduced, trainable_variables))

    with package_of(scaler).StatelessScope() as scope:
        assign(trainable_variables, optimizer_variables)
        distribution.apply(scaler, grads, groups[0], apply)
    return tuple(list(map(scope.get_current_value, group)) for group in groups)


def _patch_training(keras: Any) -> None:
    """Keras builds and compiles a training step without asking its optimizer."""
    model = keras.Model
    _patch(model, "make_train_function", functools.partial(_make_train_function, keras))
    _patch(keras.callbacks.CallbackList, "on_train_begin", _on_train_begin)
    if keras.backend.backend() == "tensorflow":
        from hvdbind.tensorflow import sync_batch_norm  # which imports TensorFlow

        # `synchronized=True` would otherwise mean the replicas of a tf.distribute strategy.
        sync_batch_norm.honour_synchronized(keras.layers.BatchNormalization)
        if hasattr(model, "_make_function"):
            _patch(model, "_make_function", _make_function)


def _on_train_begin(own: Method, callbacks: Any, logs: Any = None) -> None:
    """A callback cannot see the others, and some must act alike on all ranks."""
    fit.arrange(callbacks)
    own(callbacks, logs)


def _make_train_function(keras: Any, own: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Every way to train passes here, so this is the place to see that the step will reduce."""
    _prepare_step(model, support_for(keras))
    before = model.train_function
    result = own(model, *args, **kwargs)
    if keras.backend.backend() != "tensorflow" or model.train_function is before:
        return result
    if distributions := distributions_of(model):
        from hvdbind.tensorflow.sync_batch_norm import SynchronizedStep

        process_set = distributions[0].step_rule.process_set
        model.train_function = SynchronizedStep(model.train_function, process_set)
    return result and model.train_function  # only Keras 2 returns it


def _prepare_step(model: Any, support: Any) -> None:
    copies.resume(model)
    optimizer = getattr(model, "optimizer", None)
    if not (distribution := distribution_of(optimizer)):
        copies.refuse_training_alone(model)
        _refuse_scaling_before_reducing(optimizer)
        return
    if model not in distribution.models:
        distribution.models.add(model)
        model.train_function = None  # one that was traced before the wrapping would train alone
    if model.train_function is None:
        # A callback cannot broadcast before the end of the first execution.
        distribution.steps.delay_check(steps_per_execution(model) - 1)
    if _compiles_collectives(model) and (cause := support.jit_obstacle(model)):
        _turn_jit_off(model, cause)


def _refuse_scaling_before_reducing(optimizer: Any) -> None:
    parts = getattr(getattr(optimizer, "inner_optimizer", None), "optimizers", ())
    if any(map(distribution_of, parts)):
        raise ValueError(
            "With loss scaling, a rank that overflows would skip the optimizers within a "
            "MultiOptimizer while the others wait for it. Give the MultiOptimizer itself to "
            "DistributedOptimizer, and not its parts."
        )


def _make_function(own: Method, model: Any, step_function: Method) -> Any:
    """Keras turns XLA on by itself, and only tracing tells whether XLA can express the step."""
    if model.run_eagerly or not _compiles_collectives(model):
        return own(model, step_function)
    from hvdbind.keras.on_tensorflow import compiled_if_possible  # which imports TensorFlow

    step = compiled_if_possible(step_function, functools.partial(_turn_jit_off, model))
    model.jit_compile = False  # for the function around ours
    function = own(model, step)
    model.jit_compile = True
    return function


def _compiles_collectives(model: Any) -> bool:
    distribution = distribution_of(getattr(model, "optimizer", None))
    if not (distribution and model.jit_compile):
        return False
    return bool(distribution.options.hosts) or distribution.options.rule.may_be_shared()


def _turn_jit_off(model: Any, cause: str) -> None:
    model.jit_compile = False
    _warn_once(cause)


@functools.cache
def _warn_once(cause: str) -> None:
    warn_caller(
        f"hvdbind has turned jit_compile off: {cause}. "
        "Pass jit_compile=False to compile() to silence this."
    )


def _patch_saving(keras: Any) -> None:
    """A file opens with a plain optimizer, which would train alone. So the file gets a mark."""
    _patch(keras.Model, "get_compile_config", _get_compile_config)
    _patch(keras.Model, "compile_from_config", _compile_from_config)
    # HDF5 files and Keras 2's SavedModels have no public method that they pass through.
    folder = "legacy.saving" if is_keras_3(keras.optimizers.Optimizer) else "saving.legacy"
    older = sys.modules.get(f"{keras.__name__}.src.{folder}.saving_utils")
    if hasattr(older, "model_metadata") and hasattr(older, "compile_args_from_training_config"):
        _patch(older, "model_metadata", _model_metadata)
        _patch(older, "compile_args_from_training_config", _compile_args)


class _ConfigOfModel(dict[str, Any]):
    """Remembers its model for `clone_model`, which passes it on. A file gets only its items."""

    model: Any

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _get_compile_config(own: Method, model: Any) -> Any:
    config = own(model)
    if not (config and copies.deserves_mark(model)):
        return config
    if "optimizer" in config:
        saved = config["optimizer"]
        if not isinstance(saved, dict):  # it was compiled by name, and wrapped later
            saved = package_of(model.optimizer).saving.serialize_keras_object(model.optimizer)
        config = {**config, "optimizer": {**saved, copies.MARK: True}}
    if distribution_of(model.optimizer):
        config = _ConfigOfModel(config)
        config.model = model
    return config


def _compile_from_config(own: Method, model: Any, config: Any) -> None:
    is_marked = copies.is_marked(config.get("optimizer"))
    own(model, config)
    if is_marked:
        copies.mark(getattr(model, "optimizer", None))
    if isinstance(config, _ConfigOfModel):
        copies.follow(model, copies.recipe_of(config.model))


def _model_metadata(own: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    metadata = own(model, *args, **kwargs)
    if "training_config" in metadata and copies.deserves_mark(model):
        metadata["training_config"][copies.MARK] = True
    return metadata


def _compile_args(own: Method, training_config: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = own(training_config, *args, **kwargs)
    if copies.MARK in (training_config or ()):
        copies.mark(arguments["optimizer"])
    return arguments


def _patch_copying(keras: Any) -> None:
    """Keras copies and pickles by saving and loading. So a copy gets a recipe to wrap it again."""
    if not is_keras_3(keras.optimizers.Optimizer):
        _patch(keras.Model, "__reduce__", _reduce_with_attribute)
        _patch(keras.Model, "__deepcopy__", _deep_copy)
        return
    for base in (keras.Model, keras.optimizers.Optimizer):
        if base.__reduce__ is not object.__reduce__:  # the first releases copy the attributes
            _patch(base, "__reduce__", _reduce_with_state)
            if not hasattr(base, "__setstate__"):
                base.__setstate__ = _set_attributes
            _patch(base, "__setstate__", _set_state)


def _reduce_with_state(own: Method, owner: Any) -> Any:
    if not (recipe := copies.recipe_of(owner)):
        return own(owner)
    load, arguments = own(owner)
    base = getattr(owner, "_hvdbind_base", type(owner))  # a pickle cannot name our subclass
    return getattr(base, load.__name__), arguments, {copies.RECIPE: recipe}


def _set_attributes(owner: Any, state: dict[str, Any]) -> None:
    vars(owner).update(state)


def _set_state(own: Method, owner: Any, state: dict[str, Any]) -> None:
    if copies.RECIPE in state:
        copies.follow(owner, state[copies.RECIPE])
    else:
        own(owner, state)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Method, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _reduce_with_attribute(own: Method, model: Any) -> Any:
    """Keras 2 would take a state for all of the model's attributes."""
    if not (model.built and (recipe := copies.recipe_of(model))):
        return own(model)
    load, arguments = own(model)
    loaded = _Call(load, *arguments)
    marking = _Call(setattr, _Call(getattr, loaded, "optimizer"), copies.RECIPE, recipe)
    return operator.getitem, ((loaded, marking), 0)


def _deep_copy(own: Method, model: Any, memo: dict[int, Any]) -> Any:
    copied = own(model, memo)
    copies.follow(copied, copies.recipe_of(model))
    return copied
