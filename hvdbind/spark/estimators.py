"""Tells a program that imports one of Horovod's estimators what to use in its place."""

from __future__ import annotations

import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType

_NAMES = ("common", "data_loaders", "keras", "lightning", "torch")
_MODULES = {f"hvdbind.spark.{name}" for name in _NAMES}


class EstimatorFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        raise ImportError(
            f"There is no {module.__name__}. Horovod's Spark estimators rest on Petastorm, which "
            "is no longer maintained. Train from Parquet under spark.run instead, as "
            "examples/spark_parquet.py in hvdbind's sources does."
        )
