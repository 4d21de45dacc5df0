"""Makes `import horovod` give hvdbind."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from hvdbind.bootstrap import settings
from hvdbind.compat import module_paths, runner
from hvdbind.engines.horovod import library

_AVERAGE = {"compat.common_util": "handle_average_backwards_compatibility"}
_FOR_TENSORFLOW = "check_num_rank_power_of_2 gpu_available handle_average_backwards_compatibility"
# The names that a module gains when it is imported through the alias, by the module that has them.
_OLD_NAMES = {
    "common.elastic": {"common.exceptions": "HorovodInternalError HostsUpdatedInterrupt"},
    "mxnet": {"compat.common_util": "split_list"},
    "mxnet.mpi_ops": _AVERAGE,
    "runner": {"compat.runner": "run"},
    "tensorflow": {
        "compat.common_util": f"{_FOR_TENSORFLOW} split_list",
        "compat.tensorflow_util": "_executing_eagerly refs_to_vars vars_to_refs",
    },
    "tensorflow.elastic": {"common.exceptions": "HorovodInternalError", "common.elastic": "run_fn"},
    "tensorflow.mpi_ops": {"compat.common_util": _FOR_TENSORFLOW},
    "torch.mpi_ops": {**_AVERAGE, "torch.compression": "Compression"},
}
# Horovod imports these by itself, so programs use them as attributes with no import of their own.
_ALWAYS_LOADED = ("common", "runner")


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
    vars(root).update(__file__=file, __version__=settings.HOROVOD_VERSION, run=runner.run)
    vars(root).update(__getattr__=_load_on_use)
    return root


def _load_on_use(name: str) -> ModuleType:
    if name not in _ALWAYS_LOADED:
        raise AttributeError(f"module 'horovod' has no attribute {name!r}")
    return importlib.import_module(f"horovod.{name}")


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if package != "horovod":
            return None
        if inner and inner not in module_paths.LACKING and not module_paths.ours(inner):
            return None
        if inner == "runner.launch":  # which `python -m` may run
            return ModuleSpec(fullname, self, origin=runner.__file__)
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds after this, so ours is loaded only once."""
        path = module.__name__.partition(".")[2]
        sys.modules[module.__name__] = _load(path) if path else _root()

    def get_code(self, fullname: str) -> CodeType:
        """For `python -m horovod.runner.launch`."""
        source = "from hvdbind.compat.runner import run_commandline; run_commandline()"
        return compile(source, fullname, "exec")


def _load(path: str) -> ModuleType:
    if not (name := module_paths.ours(path)):
        raise ImportError(module_paths.explain_lack(path))
    ours = importlib.import_module(name)
    for home, names in _OLD_NAMES.get(path, {}).items():
        source = importlib.import_module(str(module_paths.ours(home) or f"hvdbind.{home}"))
        for old_name in names.split():
            vars(ours).setdefault(old_name, getattr(source, old_name))
    # `from horovod.common import util` does not ask the alias, so the parent prepares its children.
    for inner in (*module_paths.MOVED, *_OLD_NAMES):
        parent, _, child = inner.rpartition(".")
        if parent == path and module_paths.ours(inner):
            setattr(ours, child, _load(inner))
    return ours


_ALIAS = _Alias()
