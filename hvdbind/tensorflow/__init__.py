"""`import hvdbind.tensorflow as hvd` in place of `import horovod.tensorflow as hvd`.

The in-place forms take a `tf.Variable`, and the async forms work only in eager code. The Average of
IndexedSlices is a true division even for integers.
"""

from hvdbind import common
from hvdbind.common.extension import require

require("tensorflow")

from hvdbind.common import *
from hvdbind.tensorflow import elastic
from hvdbind.tensorflow.compression import Compression
from hvdbind.tensorflow.functions import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
from hvdbind.tensorflow.mpi_ops import (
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
    synchronize,
)
from hvdbind.tensorflow.mpi_ops import directed_ops as _directed
from hvdbind.tensorflow.optimizer import DistributedOptimizer
from hvdbind.tensorflow.place_ops import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from hvdbind.tensorflow.sync_batch_norm import SyncBatchNormalization
from hvdbind.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape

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
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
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
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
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
    "local_rank_op",
    "local_rank_zero_first",
    "local_size_op",
    "poll",
    "process_set_included_op",
    "rank_op",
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
    "size_op",
    "synchronize",
]
__all__ += common.__all__
