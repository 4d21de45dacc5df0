"""`import hvdbind.mxnet as hvd` in place of `import horovod.mxnet as hvd`."""

from hvdbind import common
from hvdbind.common.extension import require

require("mxnet")

from hvdbind.common import *
from hvdbind.mxnet.compression import Compression
from hvdbind.mxnet.functions import broadcast_parameters
from hvdbind.mxnet.mpi_ops import (
    allgather,
    allgather_async,
    allgather_object,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    broadcast_object,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    join,
    local_rank_zero_first,
    poll,
    reducescatter,
    reducescatter_async,
    synchronize,
)
from hvdbind.mxnet.optimizer import DistributedOptimizer, DistributedTrainer

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_parameters",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "local_rank_zero_first",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "synchronize",
]
__all__ += common.__all__
