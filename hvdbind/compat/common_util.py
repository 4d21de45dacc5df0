"""`horovod.common.util`"""

from __future__ import annotations

from typing import Callable

from hvdbind import common
from hvdbind.common import check_extension
from hvdbind.common.buckets import split_list
from hvdbind.common.extension import parse_version

__all__ = [
    "ccl_built",
    "check_extension",
    "ddl_built",
    "extension_available",
    "gloo_built",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    return (*parse_version(ver), 0, 0)[:3] >= (*parse_version(target), 0, 0)[:3]


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and not num_rank & (num_rank - 1)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    try:
        check_extension(ext_base_name)
    except ImportError as error:
        if verbose:
            print(error)
        return False
    return True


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
