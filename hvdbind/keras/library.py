"""The Keras that this process uses, and the support for its backend."""

from __future__ import annotations

import importlib
from typing import Any

from hvdbind.common.extension import check_extension
from hvdbind.contract import settings

BACKENDS = ("tensorflow", "torch")


def _import_keras() -> Any:
    if settings.wants_legacy_keras():
        return importlib.import_module("tf_keras")
    check_extension("keras")
    return importlib.import_module("keras")


def support_for(keras: Any) -> Any:
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise ImportError(
            f"hvdbind.keras does not run on the {name} backend. "
            f"Set KERAS_BACKEND to {' or '.join(BACKENDS)}."
        )
    return importlib.import_module(f"{__package__}.on_{name}")


keras = _import_keras()
backend = support_for(keras)
