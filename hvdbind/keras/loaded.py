"""Keeps a model that was saved with a distributed optimizer from training alone on each rank.

Its file opens anywhere, with a plain optimizer. So the file gets a mark where Keras ignores one,
and the mark passes to the optimizer that is made from the file.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from hvdbind.common import job
from hvdbind.keras.distribution import distribution_of, is_keras_3
from hvdbind.keras.wrapping import Method

_MARK = "hvdbind_distributed"


def refuse_training_alone(model: Any) -> None:
    has_peers = job.running and job.running.place.size > 1 and not job.running.inherited
    if has_peers and _was_distributed(getattr(model, "optimizer", None)):
        raise ValueError(
            "This model was saved with a DistributedOptimizer, but Keras's load_model gave it a "
            "plain one, so each rank would train alone. Open it with hvd.load_model, or call "
            "hvd.DistributedOptimizer(model.optimizer). To train alone, compile it with a new "
            "optimizer."
        )


def _was_distributed(optimizer: Any) -> bool:
    holders = optimizer, getattr(optimizer, "inner_optimizer", None)
    return any(getattr(holder, "__dict__", {}).get(_MARK) for holder in holders)


def _deserves_mark(model: Any) -> bool:
    optimizer = getattr(model, "optimizer", None)
    return bool(distribution_of(optimizer)) or _was_distributed(optimizer)


def _mark(optimizer: Any) -> None:
    if hasattr(optimizer, "apply_gradients"):
        vars(optimizer)[_MARK] = True


@functools.cache
def mark_saved_models(keras: Any) -> None:
    model = keras.Model
    model.get_compile_config = _marking_config(keras, model.get_compile_config)
    model.compile_from_config = _reading_config(model.compile_from_config)
    # HDF5 files and Keras 2's SavedModels have no public method that they pass through.
    folder = "legacy.saving" if is_keras_3(keras.optimizers.Optimizer) else "saving.legacy"
    older: Any = sys.modules.get(f"{keras.__name__}.src.{folder}.saving_utils")
    if hasattr(older, "model_metadata") and hasattr(older, "compile_args_from_training_config"):
        older.model_metadata = _marking_metadata(older.model_metadata)
        older.compile_args_from_training_config = _reading_metadata(
            older.compile_args_from_training_config
        )


def _marking_config(keras: Any, own: Method) -> Method:
    @functools.wraps(own)
    def get_compile_config(self: Any) -> Any:
        config = own(self)
        if not (config and "optimizer" in config and _deserves_mark(self)):
            return config
        saved = config["optimizer"]
        if not isinstance(saved, dict):  # it was compiled by name, and wrapped later
            saved = keras.saving.serialize_keras_object(self.optimizer)
        return {**config, "optimizer": {**saved, _MARK: True}}

    return get_compile_config


def _reading_config(own: Method) -> Method:
    @functools.wraps(own)
    def compile_from_config(self: Any, config: Any) -> None:
        is_marked = _is_marked(config.get("optimizer"))
        own(self, config)
        if is_marked:
            _mark(getattr(self, "optimizer", None))

    return compile_from_config


def _is_marked(saved: Any) -> bool:
    """Files of 0.1 have no mark, but name a private module, which Keras's own never do."""
    if not isinstance(saved, dict):
        return False
    is_private = str(saved.get("module")).startswith(("keras.src.optim", "tf_keras.src.optim"))
    return (
        _MARK in saved or is_private or _is_marked(saved.get("config", {}).get("inner_optimizer"))
    )


def _marking_metadata(own: Method) -> Method:
    @functools.wraps(own)
    def model_metadata(model: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = own(model, *args, **kwargs)
        if "training_config" in metadata and _deserves_mark(model):
            metadata["training_config"][_MARK] = True
        return metadata

    return model_metadata


def _reading_metadata(own: Method) -> Method:
    @functools.wraps(own)
    def compile_args(training_config: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = own(training_config, *args, **kwargs)
        if _MARK in (training_config or ()):
            _mark(arguments["optimizer"])
        return arguments

    return compile_args
