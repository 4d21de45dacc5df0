"""DistributedOptimizer for Module, and DistributedTrainer for Gluon."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from hvdbind.common.buckets import deal, natural_order
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.training import GradientRule, resolve_groups
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import Average, Sum
from hvdbind.mxnet.compression import Compression
from hvdbind.mxnet.dispatch import enqueue


def _reduce(rule: GradientRule, grads: Sequence[Tensor], name: str, priority: int) -> None:
    pairs = [rule.compression.compress(grad) for grad in grads]
    call = rule.call(name)._replace(hints={"priority": priority, "gradients": True})
    enqueue(call, [tensor for tensor, _ in pairs], in_place=True)
    for grad, (tensor, context) in zip(grads, pairs):
        if (result := rule.compression.decompress(tensor, context)) is not grad:
            result.copyto(grad)


def _nbytes(array: Tensor) -> int:
    return int(array.size * np.dtype(array.dtype).itemsize)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient before `optimizer` takes it. All else is `optimizer`'s own."""

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(
                f"Expected an MXNet optimizer, not {optimizer!r}. See mx.optimizer.create."
            )
        rule = GradientRule(
            Average, gradient_predivide_factor, process_set, Compression.none, False
        )
        self.__dict__.update(
            _optimizer=optimizer, _rule=rule.check(), _groups=resolve_groups(0, num_groups)
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # while being unpickled
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def create_state(self, index: Any, weight: Tensor) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Tensor) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _average(self, index: Any, grad: Any) -> None:
        """MXNet passes one gradient, or several at a time as lists."""
        if not self._rule.is_shared():
            return
        pairs = list(zip(index, grad)) if isinstance(index, (list, tuple)) else [(index, grad)]
        for number, bucket in enumerate(deal(pairs, self._groups, lambda pair: _nbytes(pair[1]))):
            indices, grads = zip(*bucket)
            _reduce(self._rule, grads, f"gradients.{indices[0]}-{indices[-1]}", -number)


class DistributedTrainer(mx.gluon.Trainer):
    """A Trainer that steps on the average gradient. Give `step` this rank's batch size.

    As with Horovod on CPUs, `allreduce_grads` leaves sums, and the update divides.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        rule = GradientRule(Average, gradient_predivide_factor, process_set, compression, False)
        self._rule = rule.check()._replace(op=Sum)
        self._groups = resolve_groups(0, num_groups)
        self._prefix = prefix or ""
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer reduces by itself, and has unwrapped its optimizer.",
                stacklevel=2,
            )
            optimizer = optimizer._optimizer
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        if len(self._contexts or ()) > 1:
            raise ValueError("DistributedTrainer takes one device. Start a rank for each.")
        if self._rule.is_shared():
            self._scale *= gradient_predivide_factor / (process_set.size() or 1)

    def _allreduce_grads(self) -> None:
        if not self._rule.is_shared():
            return
        trained = [parameter for parameter in self._params if parameter.grad_req != "null"]
        trained.sort(key=lambda parameter: natural_order(parameter.name))
        grads = [parameter.list_grad()[0] for parameter in trained]
        for number, bucket in enumerate(deal(grads, self._groups, _nbytes)):
            _reduce(self._rule, bucket, f"{self._prefix}gradients.{number}", -number)
