"""Makes `import horovod` give hvdbind."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from hvdbind.compat import runner
from hvdbind.contract import settings
from hvdbind.engines.horovod import library

HOROVOD_VERSION = "0.28.1"  # the API that we match, which clients test for features

_PACKAGES = ("torch", "tensorflow", "keras", "mxnet", "common", "runner", "ray")
_OLD_MODULES = {
    "common.util": "compat.common_util",
    "tensorflow.util": "compat.tensorflow_util",
    "runner.util": "compat.runner_util",
    "runner.util.threads": "compat.runner_util.threads",
}
# Names that a package gains when it is imported through the alias, and where they come from.
_OLD_NAMES = {
    "tensorflow": {"_executing_eagerly": "compat.tensorflow_util"},
    "runner": {"run": "compat.runner"},
}


def alias_horovod() -> None:
    """From now on `horovod` and its subpackages are hvdbind's, here and in child processes.

    Call it before importing anything that imports Horovod.
    """
    if _ALIAS not in sys.meta_path:
        library.step_aside_for(_ALIAS)
        sys.modules["horovod"] = _root()
    if settings.ALIAS_FOLDER not in sys.path:
        sys.path.insert(0, settings.ALIAS_FOLDER)  # which multiprocessing hands to its children
    settings.pass_alias_on()


def _root() -> ModuleType:
    root = importlib.util.module_from_spec(ModuleSpec("horovod", _ALIAS, is_package=True))
    file = str(Path(__file__).parent.parent / "__init__.py")
    vars(root).update(__file__=file, __version__=HOROVOD_VERSION, run=runner.run)
    return root


def _target(name: str) -> str:
    path = name.removeprefix("horovod.")
    target = f"hvdbind.{_OLD_MODULES.get(path, path)}"
    if path.partition(".")[0] not in _PACKAGES or not importlib.util.find_spec(target):
        raise ModuleNotFoundError(
            f"hvdbind is standing in for Horovod, and has nothing like {name}. "
            "To use Horovod's own, run without the alias."
        )
    return target


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname.startswith("horovod."):
            _target(fullname)
        elif fullname != "horovod":
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds after this, so ours is loaded only once."""
        name = module.__name__
        ours = _root() if name == "horovod" else importlib.import_module(_target(name))
        for old_name, home in _OLD_NAMES.get(name.removeprefix("horovod."), {}).items():
            setattr(ours, old_name, getattr(importlib.import_module(f"hvdbind.{home}"), old_name))
        sys.modules[name] = ours


_ALIAS = _Alias()
