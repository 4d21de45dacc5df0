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
from hvdbind.mxnet.mpi_ops import directed_ops as _directed
from hvdbind.mxnet.optimizer import DistributedOptimizer, DistributedTrainer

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
    "synchronize",
]
__all__ += common.__all__
