"""The Keras that this process uses, and the support for its backend."""

from __future__ import annotations

import importlib
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.common.extension import check_extension
from hvdbind.contract.framework import Framework

BACKENDS = ("tensorflow", "torch", "jax")


def _import_keras() -> Any:
    if settings.wants_legacy_keras():
        return importlib.import_module("tf_keras")
    check_extension("keras")
    return importlib.import_module("keras")


def package_of(optimizer: Any) -> Any:
    """A process may hold optimizers of both Keras 2 and Keras 3."""
    for ancestor in reversed(type(optimizer).__mro__):
        package = ancestor.__module__.partition(".")[0]
        if package in ("keras", "tf_keras") and hasattr(optimizer, "apply_gradients"):
            return importlib.import_module(package)
    raise TypeError(f"Expected an optimizer of Keras or of TF1, not {type(optimizer).__name__}.")


def support_for(keras: Any) -> Any:
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise ImportError(
            f"hvdbind.keras does not run on the {name} backend. "
            f"Set KERAS_BACKEND to one of {', '.join(BACKENDS)}."
        )
    return importlib.import_module(f"{__package__}.on_{name}")


def attached(keras: Any, model: Any) -> Any:
    """On JAX, `fit` keeps the values of the variables until a callback asks for the model."""
    asking = keras.callbacks.Callback()
    asking.set_model(model)
    return asking.model


keras = _import_keras()
backend = support_for(keras)
_name = keras.backend.backend()
framework: Framework = getattr(importlib.import_module(f"hvdbind.{_name}.adapter"), _name.upper())
