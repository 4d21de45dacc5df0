"""An extension of Sphinx that fails the build if the reference lacks a public name.

autodoc leaves out whatever has no docstring, so this finds a missing docstring too.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging

import hvdbind
import hvdbind.common.elastic

# Every binding has these modules' names, which the reference shows once.
SHARED = (hvdbind.common, hvdbind.common.elastic)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("autodoc-skip-member", skip_shared)
    app.connect("env-check-consistency", warn_of_missing)
    return {"parallel_read_safe": True}


def skip_shared(app: Sphinx, kind: str, name: str, value: object, *_: object) -> bool | None:
    module = app.env.current_document.autodoc_module
    others = [shared for shared in SHARED if shared.__name__ != module]
    return kind == "module" and any(vars(other).get(name) is value for other in others) or None


def warn_of_missing(app: Sphinx, env: BuildEnvironment) -> None:
    entries = set(env.domains.python_domain.objects)
    with mock(app.config.autodoc_mock_imports):
        shown = [importlib.import_module(name) for name in env.domains.python_domain.modules]
        public = dict.fromkeys([*public_packages(), *shown])
    for module in public:
        for missing in missing_from(module, shown, entries):
            logging.getLogger(__name__).warning(
                f"{missing} has no docstring, or no page in docs/reference shows it."
            )


def public_packages() -> Iterator[ModuleType]:
    """hvdbind, and each of its packages that has an `__all__`."""
    yield hvdbind
    for found in pkgutil.walk_packages(hvdbind.__path__, "hvdbind."):
        if found.ispkg and hasattr(package := importlib.import_module(found.name), "__all__"):
            yield package


def missing_from(module: ModuleType, shown: list[ModuleType], entries: set[str]) -> Iterator[str]:
    if module not in shown or not module.__doc__:
        yield module.__name__
    for name in getattr(module, "__all__", ()):
        value = getattr(module, name)
        if inspect.ismodule(value):
            if value not in shown:
                yield value.__name__
            continue
        paths = {f"{home.__name__}.{name}" for home in shown if vars(home).get(name) is value}
        if not paths & entries:
            yield f"{module.__name__}.{name}"
        elif f"{module.__name__}.{name}" in entries and inspect.isclass(value):
            methods = {f"{module.__name__}.{name}.{method}" for method in new_methods(value)}
            yield from sorted(methods - entries)


def new_methods(cls: type) -> Iterator[str]:
    """Its public methods and properties, less those that override a base's."""
    for name, member in vars(cls).items():
        is_method = inspect.isroutine(member) or isinstance(member, property)
        is_new = not any(hasattr(base, name) for base in cls.__bases__)
        if is_method and is_new and not name.startswith("_"):
            yield name
