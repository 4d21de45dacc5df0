"""Lets Hugging Face's accelerate choose the backend on CPUs, where it would insist on Gloo."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from hvdbind.torch.distributed.group import BACKEND

_MODULE = "accelerate.state"


def allow_backend() -> None:
    """Now, or once the program imports accelerate."""
    if module := sys.modules.get(_MODULE):
        _change(module)
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname != _MODULE:
            return None
        sys.meta_path.remove(self)
        if spec := importlib.util.find_spec(fullname):
            loader: Any = spec.loader
            loader.exec_module = functools.partial(_load_and_change, loader.exec_module)
        return spec


def _load_and_change(load: Any, module: Any) -> None:
    load(module)
    _change(module)


def _change(module: Any) -> None:
    """A version without that method is left to refuse the backend by itself."""
    if not (choose := getattr(getattr(module, "PartialState", None), "_prepare_backend", None)):
        return

    @functools.wraps(choose)
    def choose_ours_too(*arguments: Any, **options: Any) -> Any:
        backend, kind = choose(*arguments, **options)
        is_asked_for = BACKEND in (*arguments[1:], *options.values())
        return BACKEND if is_asked_for and backend == "gloo" else backend, kind

    module.PartialState._prepare_backend = choose_ours_too
