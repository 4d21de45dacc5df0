"""Reading and replacing the values of a parameter's gradient."""

from __future__ import annotations

from collections.abc import Collection
from typing import Union

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.torch import placeholders
from hvdbind.torch.adapter import TORCH

Seal = Union[int, Tensor, None]


def seal(grad: Tensor | None) -> Seal:
    """A hash of the values. Version counters miss `unscale_` and edits through `.data`."""
    if grad is None:
        return None
    values = grad._values() if grad.is_sparse else grad
    if not values.is_cpu:
        return _seal_on_device(values)
    staged = TORCH.stage(values)
    return _native.fingerprint(staged.data_ptr(), staged.nbytes)


def _seal_on_device(values: Tensor) -> Tensor:
    """A sum of the bits. It stays on the device, as reading it would stall the backward pass."""
    flat = values.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.view(torch.int16 if flat.element_size() == 2 else torch.int32).sum()


def any_edited(seals: dict[Tensor, Seal]) -> bool:
    """Waits once for each device."""
    verdicts: dict[torch.device, list[Tensor]] = {}
    for parameter, before in seals.items():
        differs = seal(parameter.grad) != before
        if isinstance(differs, Tensor):
            verdicts.setdefault(differs.device, []).append(differs)
        elif differs:
            return True
    return any(torch.stack(each).any() for each in verdicts.values())


def dense_gradient(parameter: Tensor) -> Tensor:
    grad = parameter.grad
    if grad is None:
        return torch.zeros_like(parameter)
    return grad.to_dense() if grad.is_sparse else grad


def are_apart(parameters: Collection[Tensor]) -> bool:
    """Whether each has a dense gradient whose memory no other one shares."""
    storages = {
        grad.untyped_storage().data_ptr()
        for parameter in parameters
        if (grad := parameter.grad) is not None and not grad.is_sparse
    }
    return len(storages) == len(parameters)


def store(parameter: Tensor, result: Tensor, may_take: bool) -> None:
    """Keeps the gradient object, and any view of it, valid. `may_take` gives up `result`."""
    grad = parameter.grad
    if grad is None or grad.is_sparse:
        parameter.grad = result
        return
    placeholders.unmark(grad)
    if may_take and grad.stride() == result.stride() and _has_memory_to_itself(grad):
        grad.data, result.data = result.data, grad.data  # spares a pass over all gradients
    else:
        grad.copy_(result)


def _has_memory_to_itself(tensor: Tensor) -> bool:
    """False if it cannot be known: older torch has no count, and CUDA graphs hold addresses."""
    count_users = getattr(torch._C, "_storage_Use_Count", None)
    if not count_users or not tensor.is_cpu or tensor.requires_grad:
        return False
    storage = tensor.untyped_storage()
    lent_by_another_library = not storage.resizable()
    return count_users(storage._cdata) == 2 and not lent_by_another_library  # `storage` is one
