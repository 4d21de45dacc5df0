"""`import hvdbind.torch as hvd` in place of `import horovod.torch as hvd`.

A result of 8 MiB or more reuses the memory of an earlier one that the program has dropped, so a
rank may keep up to 128 MiB that the program does not use.
"""

from hvdbind import common
from hvdbind.common.extension import require

require("torch")

from hvdbind.common import *
from hvdbind.torch import data, elastic, profiling
from hvdbind.torch.compression import Compression
from hvdbind.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from hvdbind.torch.mpi_ops import (
    allgather,
    allgather_async,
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
    sparse_allreduce_async,
    synchronize,
)
from hvdbind.torch.mpi_ops import directed_ops as _directed
from hvdbind.torch.optimizer import DistributedOptimizer
from hvdbind.torch.sync_batch_norm import SyncBatchNorm

profiling.follow_the_profiler()

send = _directed.send
send_async = _directed.send_async
recv = _directed.recv
recv_async = _directed.recv_async
sendrecv = _directed.sendrecv
reduce = _directed.reduce
reduce_async = _directed.reduce_async
gather = _directed.gather
gather_async = _directed.gather_async
scatter = _directed.scatter
scatter_async = _directed.scatter_async

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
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
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "data",
    "elastic",
    "gather",
    "gather_async",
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
    "recv",
    "recv_async",
    "reduce",
    "reduce_async",
    "reducescatter",
    "reducescatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "sendrecv",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += common.__all__
