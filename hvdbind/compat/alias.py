"""Makes `import horovod` give hvdbind."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from hvdbind.bootstrap import settings
from hvdbind.compat import runner
from hvdbind.engines.horovod import library

# These and all below them are ours of the same path, unless the table says otherwise.
_PACKAGES = (
    *("torch", "tensorflow", "keras", "mxnet", "numpy", "jax"),
    *("common", "data", "runner", "ray", "spark"),
)
# Horovod imports these by itself, so programs use them as attributes with no import of their own.
_ALWAYS_LOADED = ("common", "runner")

_AVERAGE = "handle_average_backwards_compatibility"
_FOR_TENSORFLOW = f"check_num_rank_power_of_2 gpu_available {_AVERAGE}"
_SECRET = "SECRET_LENGTH DIGEST_LENGTH make_secret_key compute_digest check_digest"
# For each of Horovod's paths, either our module that stands for it, or the names that it gains from
# others of ours. One that we lack begins empty. No path here has the package's name.
_PATHS: dict[str, str | dict[str, str]] = {
    "common.elastic": {"common.exceptions": "HorovodInternalError HostsUpdatedInterrupt"},
    "common.util": "compat.util",
    "mxnet": {"compat.util": "split_list"},
    "mxnet.mpi_ops": {"compat.util": _AVERAGE},
    "runner": {"compat.runner": "run"},
    "runner.common": {},
    "runner.common.util": {},
    "runner.common.util.env": {"compat.runner": "get_env_rank_and_size"},
    "runner.common.util.secret": {"compat.runner": _SECRET},
    "runner.common.util.timeout": {"compat.runner": "Timeout TimeoutException"},
    "runner.elastic": {},
    "runner.elastic.discovery": {"compat.runner": "HostDiscovery HostDiscoveryScript FixedHosts"},
    "runner.launch": "compat.runner",
    "runner.util": {},
    "runner.util.threads": {"compat.runner": "in_thread"},
    "spark.runner": "spark",
    "tensorflow": {
        "compat.util": f"{_FOR_TENSORFLOW} split_list",
        "compat.tensorflow": "_executing_eagerly refs_to_vars vars_to_refs",
    },
    "tensorflow.elastic": {"common.exceptions": "HorovodInternalError", "common.elastic": "run_fn"},
    "tensorflow.mpi_ops": {"compat.util": _FOR_TENSORFLOW},
    "tensorflow.util": "compat.tensorflow",
    "torch.mpi_ops": {"compat.util": _AVERAGE, "torch.compression": "Compression"},
}
# Those that nothing stands for, by their parents. They are found, and explain that on import.
_LACKING = {
    "": "_keras",
    "ray": "adapter driver_service",
    "runner": "driver gloo_run http js_run mpi_run run_task task task_fn",
    "runner.common": "service",
    "runner.common.util": "codec config_parser host_hash hosts network safe_shell_exec settings "
    "tiny_shell_exec",
    "runner.elastic": "constants driver registration rendezvous settings worker",
    "runner.util": "cache lsf network remote streams",
    "spark": "conf driver gloo_run mpi_run tensorflow",
    "tensorflow": "data gradient_aggregation gradient_aggregation_eager",
}
_REMEDIES = {
    "tensorflow.data": "Its compute_service is not provided. Use TensorFlow's data service.",
}


def alias_horovod() -> None:
    """Makes `horovod` and its subpackages give hvdbind's, here and in child processes.

    Call it before importing anything that imports Horovod.
    """
    if _ALIAS not in sys.meta_path:
        library.step_aside_for(_ALIAS)
        sys.modules["horovod"] = _root()
    if settings.ALIAS_FOLDER not in sys.path:
        sys.path.insert(0, settings.ALIAS_FOLDER)  # which multiprocessing hands to its children
    settings.pass_alias_on()


def _root() -> ModuleType:
    root = _empty("")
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
        if inner and not (inner in _PATHS or _is_lacking(inner) or _is_ours(inner)):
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


def _is_lacking(path: str) -> bool:
    parent, _, name = path.rpartition(".")
    return name in _LACKING.get(parent, "").split()


def _is_ours(path: str) -> bool:
    """Whether we have a module of that very path."""
    if path.partition(".")[0] not in _PACKAGES:
        return False
    try:
        return bool(importlib.util.find_spec(f"hvdbind.{path}"))
    except ModuleNotFoundError:  # its parent is no package here
        return False


@cache
def _load(path: str) -> ModuleType:
    if _is_lacking(path):
        remedies = (text for start, text in _REMEDIES.items() if path.startswith(start))
        remedy = next(remedies, "It is one of Horovod's inner parts, so it needs the real Horovod.")
        raise ImportError(
            f"hvdbind is standing in for Horovod, and has nothing like horovod.{path}. {remedy}"
        )
    if isinstance(entry := _PATHS.get(path, {}), str):
        return importlib.import_module(f"hvdbind.{entry}")
    module = importlib.import_module(f"hvdbind.{path}") if _is_ours(path) else _empty(f".{path}")
    for home, names in entry.items():
        source = importlib.import_module(f"hvdbind.{home}")
        for name in names.split():
            vars(module).setdefault(name, getattr(source, name))
    # `from horovod.common import util` does not ask the alias, so the parent prepares its children.
    for inner in _PATHS:
        parent, _, child = inner.rpartition(".")
        if parent == path:
            setattr(module, child, _load(inner))
    return module


def _empty(suffix: str) -> ModuleType:
    return importlib.util.module_from_spec(ModuleSpec(f"horovod{suffix}", _ALIAS, is_package=True))


_ALIAS = _Alias()
