"""PowerSGD for torch's optimizer. Its rule is in training/powersgd.py.

A bucket's op carries its Ps, with the gradients that go whole, and may start during the backward
pass. The Qs follow at the end of the round, and only then does the state change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common.collectives import Call, run, start
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.torch import gradients
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import Packed
from hvdbind.torch.finite import not_finite
from hvdbind.torch.parameters import Groups, shape_of
from hvdbind.torch.scalers import scaled_step, scales_in_use
from hvdbind.torch.techniques.plain import Bucket, State, Technique
from hvdbind.training.powersgd import PowerSGD
from hvdbind.training.rules import GradientRule

_SCALE = "loss scale"  # the key of that by which the errors are multiplied


class _Memory(NamedTuple):
    """Of one parameter."""

    error: Tensor
    q: Tensor


class _Projection(NamedTuple):
    """A bucket after its first op."""

    number: int
    ps: dict[Tensor, Tensor]  # by parameter
    whole: list[Tensor]


class LowRank(Technique):
    differs_by_rank = True

    def __init__(self, rule: GradientRule) -> None:
        super().__init__(rule)
        self._powersgd: PowerSGD = rule.compression
        self._powersgd.check(rule)
        self._memories: dict[Tensor, _Memory] = {}
        self._scaler: Any = None
        self._scale = 1.0
        self._is_loaded = False  # from a run with a GradScaler, and not used since

    def pack(self, bucket: Bucket, dense: Sequence[Tensor], lent: set[int] | None) -> Packed:
        shrunk = [parameter for parameter in dense if self._shrinks(parameter)]
        whole = [parameter for parameter in dense if not self._shrinks(parameter)]

        def store(results: list[Tensor]) -> _Projection:
            for parameter, result in zip(whole, results[len(shrunk) :]):
                gradients.store_dense(parameter, result)
            return _Projection(bucket.number, dict(zip(shrunk, results)), results[len(shrunk) :])

        with torch.no_grad(), _in_full_precision(dense):
            self._follow_the_scale()
            tensors = [self._project(parameter) for parameter in shrunk]
            tensors += (gradients.dense_gradient(parameter).clone() for parameter in whole)
        return Packed(self.rule, tensors, store)

    def _shrinks(self, parameter: Tensor) -> bool:
        shape, element_bytes = shape_of(parameter) or (), parameter.dtype.itemsize
        return parameter.dtype.is_floating_point and self._powersgd.shrinks(shape, element_bytes)

    def _project(self, parameter: Tensor) -> Tensor:
        matrix = _as_matrix(gradients.dense_gradient(parameter))
        if not (memory := self._memories.get(parameter)):
            return _product(_tall(matrix), self._first_q(matrix))
        return _product(_tall(matrix), memory.q) + _product(_tall(memory.error), memory.q)

    def _first_q(self, matrix: Tensor) -> Tensor:
        """The same on every rank, and drawn without the program's generator."""
        shape, generator = (min(matrix.shape), self._powersgd.rank), torch.Generator("cpu")
        return torch.randn(shape, generator=generator.manual_seed(0), device="cpu").to(matrix)

    def finish_round(self, stored: list[_Projection]) -> None:
        shrunk = [parameter for bucket in stored for parameter in bucket.ps]
        if not_finite([each for bucket in stored for each in (*bucket.ps.values(), *bucket.whole)]):
            # No step will use any of these gradients, so none of them may be remembered.
            for parameter in shrunk:
                gradients.own_dense_gradient(parameter).fill_(math.nan)
            return
        with _in_full_precision(shrunk):
            for finish in [self._start_qs(bucket) for bucket in stored if bucket.ps]:
                finish()

    def _start_qs(self, bucket: _Projection) -> Callable[[], None]:
        ps = [torch.linalg.qr(p).Q for p in bucket.ps.values()]
        memories = [self._add_to_error(parameter) for parameter in bucket.ps]
        own_qs = [_product(_tall(memory.error).T, p) for memory, p in zip(memories, ps)]
        handle = start(TORCH, self.rule.call(self.name(f"{bucket.number}.q")), own_qs)

        def finish() -> None:
            for memory, p, own_q in zip(memories, ps, own_qs):
                _tall(memory.error).addmm_(p, own_q.T, alpha=-1)
            for parameter, memory, p, q in zip(bucket.ps, memories, ps, handle.wait()):
                _store_product(parameter, p, q)
                # A column of zeros would stay one for ever, so the one before it goes on.
                lengths = torch.linalg.vector_norm(q, dim=0)
                is_usable = (lengths > 0) & (lengths < math.inf)
                memory.q.copy_((q / lengths).where(is_usable, memory.q))

        return finish

    def _add_to_error(self, parameter: Tensor) -> _Memory:
        matrix = _as_matrix(gradients.dense_gradient(parameter))
        memory = self._memory_of(parameter)
        memory.error.add_(matrix)
        return memory

    def _memory_of(self, parameter: Tensor) -> _Memory:
        if parameter not in self._memories:
            with torch.inference_mode(False):
                error = _as_matrix(torch.zeros_like(parameter)).contiguous()
                self._memories[parameter] = _Memory(error, self._first_q(error))
        return self._memories[parameter]

    # The errors are in the units of the gradients, which a GradScaler changes now and then.

    def before_scaled_step(self, groups: Groups, is_fused: bool) -> None:
        if (step := scaled_step()) and step.scaler is not self._scaler:
            self._scaler, self._scale = step.scaler, step.scaler.get_scale()

    def _follow_the_scale(self) -> None:
        scale = self._scaler.get_scale() if self._scaler else self._scale
        if self._is_loaded and not self._scaler:
            # Among several, the least can do the least harm.
            scale = scale if scale in (found := scales_in_use()) else min(found, default=1.0)
        if scale != self._scale and self._memories:
            errors = [each.error for each in self._memories.values()]
            torch._foreach_mul_(errors, scale / self._scale)
        self._scale, self._is_loaded = scale, False

    # Its state.

    def before_commit(self) -> None:
        """Gives every rank the mean of the errors, which works while some have joined."""
        if not (self.rounds and self.rule.is_shared()):
            return
        parameters = [parameter for bucket in self.rounds.buckets() for parameter in bucket]
        own = [1, *(parameter in self._memories for parameter in parameters)]
        present, *counts = self.rule.add_up(TORCH, self.name("errors.known"), own)
        if errors := [self._memory_of(p).error for p, count in zip(parameters, counts) if count]:
            call = Call(ALLREDUCE, self.name("errors"), self.rule.process_set, Sum)
            run(TORCH, call._replace(postscale=1 / present), errors, in_place=True)

    def added_state(self) -> State:
        state: State = {p: each._asdict() for p, each in self._memories.items()}
        is_scaled = self._scaler or self._is_loaded or self._scale != 1
        return {**state, _SCALE: self._scale} if is_scaled else state

    def take_added_state(self, state: State) -> None:
        """Only the errors are of use if they come from a run with another rank of matrix."""
        self._memories, self._scale = {}, state.get(_SCALE, 1.0)
        for parameter, saved in state.items():
            if isinstance(parameter, Tensor) and "error" in saved:
                memory = self._memory_of(parameter)
                memory.error.copy_(saved["error"].reshape_as(memory.error))
                if saved["q"].shape == memory.q.shape:
                    memory.q.copy_(saved["q"])
        self._is_loaded = _SCALE in state


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _tall(matrix: Tensor) -> Tensor:
    """So that P is the larger factor, since the backward pass hides its transfer and not Q's."""
    return matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T


def _product(matrix: Tensor, thin: Tensor) -> Tensor:
    """On a CPU it is several times faster if the thin one lies in memory by columns."""
    columns = thin.T.contiguous()
    return matrix @ columns.T if matrix.is_contiguous() else (columns @ matrix.T).T.contiguous()


def _store_product(parameter: Tensor, p: Tensor, q: Tensor) -> None:
    grad = gradients.own_dense_gradient(parameter)
    gradients.unmark(grad)
    left, right = (p, q) if len(grad) == len(p) else (q, p)
    if grad.is_contiguous() and grad.dtype == p.dtype:
        torch.mm(left, right.T, out=grad.view(len(grad), -1))
    else:
        grad.copy_((left @ right.T).view_as(grad))


def _in_full_precision(parameters: Sequence[Tensor]) -> torch.autocast:
    """Some programs call `backward` or `step` within `autocast`."""
    on_card = any(parameter.is_cuda for parameter in parameters)
    return torch.autocast("cuda" if on_card else "cpu", enabled=False)
