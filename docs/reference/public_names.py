"""An extension of Sphinx that shows each public name once, and warns of one that is missing.

autodoc leaves out whatever has no docstring, so that finds a missing docstring too.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging
from sphinx.util.inspect import signature, stringify_signature

import hvdbind
import hvdbind.common.elastic

# Every binding has these names, which the reference shows once.
SHARED = {
    hvdbind.common: hvdbind.common.__all__,
    hvdbind.common.elastic: ["ObjectState", "State", "run"],
}

# autodoc's own way to name defaults drops arguments from a method that several bindings export.
DEFAULTS = {
    r"<class '[\w.]+NoneCompressor'>": "Compression.none",
    r"<class '[\w.]+\.(\w+)'>": r"\1",
    r"ProcessSet\(.*?\)": "global_process_set",
    rf"(?<=\bop=){hvdbind.common.Average}\b": "Average",
}


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", is_left_out)
    app.connect("autodoc-process-signature", mend_signature)
    app.connect("env-check-consistency", warn_of_missing)


def is_left_out(app: Sphinx, within: str, name: str, value: object, *_: object) -> bool | None:
    """None leaves the choice to autodoc. A class describes its fields in its own docstring."""
    if within != "module":
        return None if is_method(value) else True
    for home, names in SHARED.items():
        is_elsewhere = home.__name__ != app.env.current_document.autodoc_module
        if is_elsewhere and name in names and value is getattr(home, name):
            return True
    return None


def is_method(member: object) -> bool:
    return inspect.isroutine(member) or isinstance(member, property)


def mend_signature(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, text: str | None, result: Any
) -> tuple[str | None, Any]:
    if has_mocked_base(value):  # whose `__new__` would give the signature
        text = stringify_signature(signature(value.__init__, True), show_annotation=False)
    for pattern, default in DEFAULTS.items():
        text = text and re.sub(pattern, default, text)
    return text, result


def has_mocked_base(value: object) -> bool:
    return inspect.isclass(value) and hasattr(value, "__sphinx_mock__")


def warn_of_missing(app: Sphinx, env: BuildEnvironment) -> None:
    entries = {
        name for name, entry in env.domains.python_domain.objects.items() if not entry.aliased
    }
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
        overrides = has_mocked_base(cls) or any(hasattr(base, name) for base in cls.__bases__)
        if is_method(member) and not overrides and not name.startswith("_"):
            yield name
