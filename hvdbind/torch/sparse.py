"""Reducing sparse tensors, by gathering their entries."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from hvdbind.common.collectives import Call, start
from hvdbind.common.process_sets import ProcessSet, global_process_set, own_members
from hvdbind.common.validation import check_reduction
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, OP_NAMES, Average, Sum
from hvdbind.torch.adapter import TORCH

SPARSE_OPS = (Average, Sum)

Pending = Callable[[], Tensor]


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Pending:
    """Starts to reduce a sparse COO `tensor`, and returns a function that gives the result.

    `op` is Average or Sum. `name`, `process_set` and the errors are those of `allreduce`.
    """
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise ValueError("sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async.")
    if op not in SPARSE_OPS:
        raise ValueError(f"Sparse tensors take Average or Sum, not {OP_NAMES.get(op, op)}.")
    check_reduction(ALLREDUCE, [TORCH.describe(tensor.detach()._values(), False)], op, 1.0, 1.0)
    handle = start(TORCH, Call(ALLGATHER, name, process_set), entries_of(tensor))
    divisor = len(own_members(process_set).ranks)

    def result() -> Tensor:
        summed = sum_of(handle.wait())
        return _divide(summed, divisor) if op == Average else summed

    return result


def entries_of(tensor: Tensor) -> list[Tensor]:
    """For an allgather. The last has no rows, and makes a difference in size a mismatch."""
    indices, values = tensor.detach()._indices(), tensor.detach()._values()
    return [indices.t(), values, values.new_empty(0, *tensor.shape)]


def sum_of(gathered: list[Tensor]) -> Tensor:
    indices, values, no_rows = gathered
    return _assemble(indices.t(), values, no_rows.shape[1:])


def _divide(summed: Tensor, divisor: int) -> Tensor:
    """Integers are truncated as in a dense Average, so only once their entries are added up."""
    if summed.is_floating_point() or summed.is_complex():
        return _assemble(summed._indices(), summed._values() / divisor, summed.shape)
    wide = summed.long().coalesce()
    values = wide.values().div(divisor, rounding_mode="trunc")
    return _assemble(wide.indices(), values.to(summed.dtype), summed.shape)


def reduce_densely(tensor: Tensor, name: str, op: int, process_set: ProcessSet) -> Pending:
    """The same result by allreduce alone, which is all that works while a rank has joined."""
    shape = tensor.shape
    touched = torch.zeros(shape[: tensor.sparse_dim()], dtype=torch.int32, device=tensor.device)
    touched[tuple(tensor._indices())] = 1
    marks = start(TORCH, Call(ALLREDUCE, f"{name}.touched", process_set, Sum), [touched])
    values = start(TORCH, Call(ALLREDUCE, f"{name}.values", process_set, op), [tensor.to_dense()])

    def result() -> Tensor:
        indices = marks.wait()[0].nonzero().t()
        return _assemble(indices, values.wait()[0][tuple(indices)], shape)

    return result


def sparse_zeros(like: Tensor, sparse_dims: int) -> Tensor:
    indices = torch.empty(sparse_dims, 0, dtype=torch.int64, device=like.device)
    return _assemble(indices, like.detach().new_empty(0, *like.shape[sparse_dims:]), like.shape)


def _assemble(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
