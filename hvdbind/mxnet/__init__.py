"""`import hvdbind.mxnet as hvd` in place of `import horovod.mxnet as hvd`.

An allreduce or broadcast returns at once, like any MXNet op, and reading its output raises
MXNetError if it failed. The other collectives wait, since their shapes depend on the other ranks.
`join` and `shutdown` first wait for MXNet's queue. A bad argument raises an MXNetError that is also
a ValueError.

The arrays of a group may share memory. On the native engine an array of more than two dimensions is
copied first, unless it is an optimizer's gradient, because oneDNN may hold it in a layout of its
own. The result of `recv`, or of `scatter` on a rank that passes None, is a constant to autograd,
and a gradient passes an in-place collective unchanged.
"""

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
