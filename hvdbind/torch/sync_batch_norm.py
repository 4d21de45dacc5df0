"""Batch normalisation over the samples of all ranks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvdbind.common import job
from hvdbind.common.basics import size
from hvdbind.common.process_sets import ProcessSet, global_process_set, restore_set, store_set
from hvdbind.contract.ops import Sum
from hvdbind.torch.mpi_ops import allreduce

_CONVERTIBLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

# The process set of each parameter that only some ranks train, by its id.
_subsets: dict[int, ProcessSet] = {}


class SyncBatchNorm(_BatchNorm):
    """In training, equals one batch norm over the combined batch. Batches may be uneven.

    It takes the arguments of torch's BatchNorm1d, and inputs of two or more dimensions. Only the
    members of `process_set` combine their batches, and the other ranks normalise alone. Training
    raises ValueError if those ranks together have fewer than two values for each channel.
    """

    _ranks: list[int] | None = None  # of the process set, in a form that can be copied

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self._ranks = store_set(process_set)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> nn.Module:
        """Returns `module` with this class in place of each of torch's batch norms.

        They keep their parameters and buffers, so an optimizer that has those stays valid. Raises
        TypeError for a lazy batch norm, or a subclass that may compute something more.
        """
        if isinstance(module, _BatchNorm) and not isinstance(module, SyncBatchNorm):
            if type(module) not in _CONVERTIBLE:
                raise TypeError(
                    f"Cannot convert a {type(module).__name__} without changing what it computes. "
                    "Run a lazy module once first, and build a subclass on hvd.SyncBatchNorm."
                )
            converted = cls(module.num_features, process_set=process_set)
            vars(converted).update(vars(module))
            return converted
        for name, child in module._modules.items():  # `named_children` gives a shared one only once
            if child is not None:
                module._modules[name] = cls.convert_sync_batchnorm(child, process_set)
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"Expected an input shaped (batch, {self.num_features}, ...), "
                f"not {tuple(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        process_set = global_process_set if self._ranks is None else restore_set(self._ranks)
        if _is_alone(process_set) or (not self.training and self.track_running_stats):
            return super().forward(input)
        return _normalise(self, input, process_set)


def adopt_torch_layers(parameters: Iterable[Tensor], process_set: ProcessSet) -> None:
    """Makes `torch.nn.SyncBatchNorm` work over the ranks that train these parameters.

    Without a process group of torch's own, it would use local statistics in silence.
    """
    for parameter in parameters:
        if process_set is global_process_set:
            _subsets.pop(id(parameter), None)
        else:
            _subsets[id(parameter)] = process_set
            weakref.finalize(parameter, _subsets.pop, id(parameter), None)
    _extend_torch_layer()


@functools.cache
def _extend_torch_layer() -> None:
    own_forward = nn.SyncBatchNorm.forward

    @functools.wraps(own_forward)
    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        has_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.training and job.running and not has_a_group:
            process_set = _process_set_of(self) if _subsets else global_process_set
            if not _is_alone(process_set):
                return _normalise(self, input, process_set)
        return own_forward(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


def _process_set_of(layer: nn.SyncBatchNorm) -> ProcessSet:
    if layer.weight is not None:
        return _subsets.get(id(layer.weight), global_process_set)
    if any(process_set.process_set_id is not None for process_set in [*_subsets.values()]):
        raise ValueError(
            "A torch.nn.SyncBatchNorm with affine=False has no weight to tell which process set "
            "trains it. Use hvd.SyncBatchNorm.convert_sync_batchnorm(model, process_set)."
        )
    return global_process_set


def _is_alone(process_set: ProcessSet) -> bool:
    return size() == 1 or (
        process_set is not global_process_set and process_set.included() is False
    )


def _normalise(layer: _BatchNorm, input: Tensor, process_set: ProcessSet) -> Tensor:
    layer._check_input_dim(input)
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean, variance, count = _global_moments(wide, process_set)
    if layer.training and layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1))
    per_channel = (-1, *[1] * (input.dim() - 2))
    scale = torch.rsqrt(variance + layer.eps) * (layer.weight if layer.affine else 1)
    output = (wide - mean.to(wide).view(per_channel)) * scale.to(wide).view(per_channel)
    if layer.bias is not None:
        output = output + layer.bias.view(per_channel)
    return output.to(input.dtype)


def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert layer.running_mean is not None and layer.running_var is not None
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked += 1
    weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
    layer.running_var.lerp_(variance.to(layer.running_var), weight)


def _global_moments(input: Tensor, process_set: ProcessSet) -> tuple[Tensor, Tensor, Tensor]:
    """One differentiable allreduce, in float64 because the variance comes from a difference."""
    dims = [0, *range(2, input.dim())]
    count = input.numel() // input.shape[1]
    if count:
        variance, mean = (m.double() for m in torch.var_mean(input, dims, correction=0))
    else:  # zeros, but in the graph: this rank must take part in the backward pass too
        variance = mean = input.sum(dims).double()
    own = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * count
    sums = allreduce(own, op=Sum, process_set=process_set)
    total = sums[0, 0].detach()
    if count < 2 and total < 2:  # reading the total makes the host wait for a GPU
        raise ValueError(f"Training needs more than 1 value per channel over all ranks: {total:g}.")
    mean = sums[1] / total
    return mean, (sums[2] / total - mean**2).clamp(min=0), total
