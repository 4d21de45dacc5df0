"""`horovod.common.util`, whose helpers clients import."""

from __future__ import annotations

import importlib
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Callable

from hvdbind import common
from hvdbind.bootstrap import settings
from hvdbind.common import HorovodVersionMismatchError, check_extension
from hvdbind.common.extension import parse_version
from hvdbind.common.validation import resolve_op
from hvdbind.training.buckets import split_list

# `horovod.common.util`

__all__ = [
    "EXTENSIONS",
    "HorovodVersionMismatchError",
    "ccl_built",
    "check_extension",
    "check_num_rank_power_of_2",
    "ddl_built",
    "env",
    "extension_available",
    "get_average_backwards_compatibility_fun",
    "get_ext_suffix",
    "get_extension_full_path",
    "gloo_built",
    "gpu_available",
    "is_iterable",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]

EXTENSIONS = ["tensorflow", "torch", "mxnet"]


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Returns whether the version `ver` is `target` or a later one."""
    return (*parse_version(ver), 0, 0)[:3] >= (*parse_version(target), 0, 0)[:3]


def num_rank_is_power_2(num_rank: int) -> bool:
    """Returns whether `num_rank` is a power of two."""
    return num_rank > 0 and not num_rank & (num_rank - 1)


check_num_rank_power_of_2 = num_rank_is_power_2


def is_iterable(x: Any) -> bool:
    """Returns whether a `for` loop can take it."""
    try:
        iter(x)
    except TypeError:
        return False
    return True


def handle_average_backwards_compatibility(op: int | None, average: bool | None) -> int:
    """Returns the op that a collective's two keywords ask for."""
    return resolve_op(op, average)


def get_average_backwards_compatibility_fun(reduce_ops: Any) -> Callable[..., int]:
    """`reduce_ops` has no effect, as the ops are the same in every binding."""
    return handle_average_backwards_compatibility


def get_ext_suffix() -> str:
    """Returns the end of a compiled extension's file name."""
    return str(sysconfig.get_config_var("EXT_SUFFIX"))


def get_extension_full_path(pkg_path: str, *args: str) -> str:
    """Returns the file of the compiled extension at `args`, beside the file `pkg_path`."""
    return f"{Path(pkg_path).parent.joinpath(*args)}{get_ext_suffix()}"


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Returns whether that framework's binding imports. With `verbose` it prints why not."""
    try:
        check_extension(ext_base_name)
    except ImportError as error:
        if verbose:
            print(error)
        return False
    return True


_COUNT_GPUS: dict[str, Callable[[Any], int]] = {
    "torch": lambda torch: torch.cuda.device_count(),
    "tensorflow": lambda tf: len(tf.config.list_physical_devices("GPU")),
    "mxnet": lambda mx: mx.context.num_gpus(),
    "jax": lambda jax: sum(device.platform == "gpu" for device in jax.devices()),
}


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether that framework is installed and finds a GPU."""
    if not (ext_base_name in _COUNT_GPUS and extension_available(ext_base_name, verbose)):
        return False
    return _COUNT_GPUS[ext_base_name](importlib.import_module(ext_base_name)) > 0


def env(**kwargs: str | None) -> AbstractContextManager[None]:
    """Sets environment variables for a `with` block. One that is None is left as it is."""
    return settings.overriding({name: value for name, value in kwargs.items() if value is not None})


def _built(query: str) -> Callable[..., bool]:
    def built(verbose: bool = False) -> bool:
        answer = bool(getattr(common, query)())
        if verbose:
            print(f"{query}: {answer}")
        return answer

    return built


mpi_built, gloo_built, nccl_built, ddl_built, ccl_built = (
    _built(f"{library}_built") for library in ("mpi", "gloo", "nccl", "ddl", "ccl")
)
