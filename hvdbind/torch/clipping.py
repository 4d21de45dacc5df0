"""Clipping an optimizer's gradients by their global norm, for `clip_norm`."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from hvdbind.contract.ops import Adasum
from hvdbind.torch import grads
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.parameters import Groups, parameters_of

_EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`


def check_clip_norm(limit: float | None, op: int) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit) or limit <= 0:
        raise ValueError(
            f"clip_norm must be a number above 0, not {limit!r}. Pass None for no clipping, or "
            "math.inf to have grad_norm without it."
        )
    if op == Adasum:
        raise ValueError(
            "Adasum combines the ranks' steps, so there are no reduced gradients for clip_norm. "
            "Call torch.nn.utils.clip_grad_norm_ before step() to clip each rank's own."
        )
    return float(limit)


@eager_only
@torch.no_grad()
def clip(groups: Groups, limit: float, scale: Tensor | None) -> Tensor:
    """Returns the norm from before. A fused optimizer has yet to divide them by `scale`."""
    values = [_values(p) for p in parameters_of(groups) if p.grad is not None]
    if not values:
        return torch.zeros((), device="cpu")
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in values:
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    norms = torch.cat([_norms(tensors).to(values[0].device) for tensors in alike.values()])
    # Sorted, since the ranks may list their parameters in different orders and must round alike.
    norm: Tensor = torch.linalg.vector_norm(norms.sort().values)
    if scale is not None:
        norm = norm / scale.to(norm.device).reshape(())
    if limit < math.inf:
        factor = (limit / (norm + _EPSILON)).clamp(max=1)
        for (device, _), tensors in alike.items():
            torch._foreach_mul_(tensors, factor.to(device))
    return norm


def _values(parameter: Tensor) -> Tensor:
    """In memory that can be written. A sparse gradient may list a row more than once."""
    if (grad := parameter.grad) is None or not grad.is_sparse:
        return grads.own_dense_gradient(parameter)
    return grad.copy_(grad.coalesce())._values()


def _norms(tensors: list[Tensor]) -> Tensor:
    """Those of halves are in float32, as they could overflow."""
    if tensors[0].element_size() > 2:
        return torch.stack(torch._foreach_norm(tensors))
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors])
