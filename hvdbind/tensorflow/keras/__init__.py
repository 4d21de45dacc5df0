"""`hvdbind.keras`, with the argument order of `horovod.tensorflow.keras`."""

from __future__ import annotations

from typing import Any

import hvdbind.keras as _keras
from hvdbind import common
from hvdbind.common import *
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Average
from hvdbind.keras import (
    Compression,
    PartialDistributedOptimizer,
    allgather,
    broadcast,
    broadcast_global_variables,
    load_model,
    reducescatter,
)
from hvdbind.keras.optimizer import distribute as distribute
from hvdbind.tensorflow.keras import callbacks, elastic

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += common.__all__


def __getattr__(name: str) -> Any:
    """Defined after the imports above, which would take its answer for a submodule."""
    return _keras.__getattr__(name)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """As `hvdbind.keras.DistributedOptimizer`, with its arguments in another order."""
    return _keras.DistributedOptimizer(**locals())


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """As `hvdbind.keras.allreduce`. An `average` of None means Average."""
    return _keras.allreduce(**locals())
