"""Lets a pickle from an earlier release name a module that has since moved."""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each with the module that has its classes now.
_MOVED = {
    "hvdbind.common.training": "hvdbind.training.rules",
    "hvdbind.keras.learning_rate": "hvdbind.keras.callbacks",
    "hvdbind.mxnet.replicas": "hvdbind.mxnet.optimizer",
    "hvdbind.training.elastic": "hvdbind.common.elastic",
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


def find_moved_modules() -> None:
    """The finder comes last, so it is asked only for a module that no other has found."""
    sys.meta_path.append(_Finder())
