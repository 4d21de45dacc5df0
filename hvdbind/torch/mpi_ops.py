"""Horovod's collectives for torch.

A trailing underscore writes the result into the input. An `_async` form returns a handle for
`poll` and `synchronize`. A `grouped_` form treats several tensors as one op. The blocking forms
that return new tensors are differentiable.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from hvdbind.common import *  # noqa: F403 (programs also reach these names through this module)
from hvdbind.common import collectives
from hvdbind.common.collectives import Call, run, start_group, start_one
from hvdbind.common.collectives import join as join
from hvdbind.common.collectives import poll as poll
from hvdbind.common.collectives import synchronize as synchronize
from hvdbind.common.compression import compressed
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER, Average
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.autograd import differentiable
from hvdbind.torch.compression import Compression
from hvdbind.torch.sparse import sparse_allreduce_async as sparse_allreduce_async


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Combines the ranks' tensors element by element with `op`, which defaults to Average."""
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return compressed(compression, partial(differentiable, call), [tensor])[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return run(TORCH, call, [tensor], in_place=True)[0]


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return start_one(TORCH, call, tensor)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return start_one(TORCH, call, tensor, in_place=True)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return compressed(compression, partial(differentiable, call), tensors)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return tuple(run(TORCH, call, tensors, in_place=True))


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return start_group(TORCH, call, tensors)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(ALLREDUCE, name, process_set, op, average, prescale_factor, postscale_factor)
    return start_group(TORCH, call, tensors, in_place=True)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, which may differ."""
    return differentiable(Call(ALLGATHER, name, process_set), [tensor])[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return start_one(TORCH, Call(ALLGATHER, name, process_set), tensor)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    return tuple(differentiable(Call(ALLGATHER, name, process_set), tensors))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return start_group(TORCH, Call(ALLGATHER, name, process_set), tensors)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Gives every rank the tensor of `root_rank`, a global rank even within a process set."""
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    return differentiable(call, [tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    return run(TORCH, call, [tensor], in_place=True)[0]


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    return start_one(TORCH, call, tensor)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    return start_one(TORCH, call, tensor, in_place=True)


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends `splits[i]` rows to member i. Given `splits`, also returns the counts received."""
    output, received = differentiable(Call(ALLTOALL, name, process_set, splits=splits), [tensor])
    return output if splits is None else (output, received)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """`synchronize` returns the output and the counts received."""
    return start_group(TORCH, Call(ALLTOALL, name, process_set, splits=splits), [tensor])


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces, and gives each rank its share of the rows. The lowest ranks get any extra."""
    call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
    return compressed(compression, partial(differentiable, call), [tensor])[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
    return start_one(TORCH, call, tensor)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
    return compressed(compression, partial(differentiable, call), tensors)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    call = Call(REDUCESCATTER, name, process_set, op, None, prescale_factor, postscale_factor)
    return start_group(TORCH, call, tensors)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every member has called it. It does not wait for pending ops."""
    collectives.barrier(TORCH, process_set)
