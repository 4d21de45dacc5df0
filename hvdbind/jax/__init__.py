"""Horovod's collectives on JAX's arrays and pytrees, and an optimizer for optax.

The collectives have the signatures of the torch binding. The blocking allreduce, allgather,
broadcast and reducescatter also take a pytree, whose leaves must have the same paths on every rank
and are sent as one op. The in-place forms take a `jax.Ref`.

A result keeps its input's sharding. If its rows do not divide among the devices, each gets all of
them. NumPy arrays and Python numbers are converted as by `jnp.asarray`, and integers that would not
survive 32 bits are refused. On the CPU the engine works in XLA's own buffers, and a result that
crosses a network is copied once.
"""

from hvdbind import common
from hvdbind.common.extension import require

require("jax")

from hvdbind.common import *
from hvdbind.common.handles import poll, synchronize
from hvdbind.jax import elastic
from hvdbind.jax.compression import Compression
from hvdbind.jax.mpi_ops import directed_ops as _directed
from hvdbind.jax.mpi_ops import join
from hvdbind.jax.mpi_ops import ops as _ops
from hvdbind.jax.optimizer import DistributedOptimizer
from hvdbind.jax.parameters import broadcast_parameters

allreduce = _ops.allreduce
allreduce_ = _ops.allreduce_
allreduce_async = _ops.allreduce_async
allreduce_async_ = _ops.allreduce_async_
grouped_allreduce = _ops.grouped_allreduce
grouped_allreduce_ = _ops.grouped_allreduce_
grouped_allreduce_async = _ops.grouped_allreduce_async
grouped_allreduce_async_ = _ops.grouped_allreduce_async_
allgather = _ops.allgather
allgather_async = _ops.allgather_async
grouped_allgather = _ops.grouped_allgather
grouped_allgather_async = _ops.grouped_allgather_async
broadcast = _ops.broadcast
broadcast_ = _ops.broadcast_
broadcast_async = _ops.broadcast_async
broadcast_async_ = _ops.broadcast_async_
alltoall = _ops.alltoall
alltoall_async = _ops.alltoall_async
reducescatter = _ops.reducescatter
reducescatter_async = _ops.reducescatter_async
grouped_reducescatter = _ops.grouped_reducescatter
grouped_reducescatter_async = _ops.grouped_reducescatter_async
barrier = _ops.barrier
broadcast_object = _ops.broadcast_object
allgather_object = _ops.allgather_object
local_rank_zero_first = _ops.local_rank_zero_first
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
    "synchronize",
]
__all__ += common.__all__
