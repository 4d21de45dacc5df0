"""Reduces an optimizer's gradients, beginning during the backward pass.

A bucket starts as soon as this rank has all of it. A peer may lack some of those gradients, so
every round ends with a census, after which all ranks start whatever they have not yet. A bucket's
op carries the gradients that are dense on some rank. If one rank started early that is all of
them, so the early op and the late ones match. Where overlap does not pay, all are late.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdbind.common.collectives import start, wait_for_all
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.training import GradientRule, NamePrefix, gatherings, overlap_pays
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.torch import grads, placeholders, sparse
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import plan_buckets
from hvdbind.torch.census import Census, take_census


class _Launch(NamedTuple):
    parameters: Sequence[Tensor]
    contexts: list[Any]  # for decompression
    handle: Handle


class GradientReducer:
    def __init__(
        self, names: dict[Tensor, str], groups: Any, rule: GradientRule, passes: int
    ) -> None:
        self.passes = passes
        self.sparse_dims: dict[Tensor, int] = {}  # of the parameters known to get sparse gradients
        self._rule = rule
        self._uncompressed = rule.compression is NoneCompressor
        self._overlaps = not self._uncompressed or overlap_pays(all(p.is_cpu for p in names))
        self._buckets: list[Sequence[Tensor]] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._hooks: dict[Tensor, Any] = {}
        # The last round's results. Freed only as their bucket starts again, their memory is reused;
        # freed all at once, it would go back to the system and cost a page fault for every 4 KiB.
        self._spent: dict[int, list[Tensor]] = {}
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.abandon_round()
        gatherings.add(self)
        self._add_buckets(plan_buckets(list(names), groups))
        layout = [[(names[p], tuple(p.shape)) for p in bucket] for bucket in self._buckets]
        self._prefix = NamePrefix((layout, rule.process_set.ranks))

    @property
    def pending(self) -> bool:
        """Whether a backward pass has left gradients that are not reduced."""
        return bool(self._passes_seen)

    def name(self, part: object) -> str:
        return f"gradients.{self._prefix.use()}.{part}"

    def track(self, parameters: Sequence[Tensor]) -> None:
        """Takes in parameters that were added or unfrozen since the last call."""
        self._add_buckets(plan_buckets([p for p in parameters if p not in self._bucket_of]))

    def _add_buckets(self, buckets: list[Sequence[Tensor]]) -> None:
        for bucket in buckets:
            self._bucket_of.update(dict.fromkeys(bucket, len(self._buckets)))
            self._buckets.append(bucket)
        for parameter in self._bucket_of:
            if parameter.requires_grad and parameter not in self._hooks:
                hook = partial(_on_gradient, weakref.ref(self))
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def abandon_round(self) -> None:
        self._passes_seen: dict[Tensor, int] = {}
        self._seals: dict[Tensor, grads.Seal] = {}
        self._ready: dict[int, int] = {}
        self._launches: dict[int, _Launch] = {}

    def on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        placeholders.unmark(parameter.grad)
        seen = self._passes_seen[parameter] = self._passes_seen.get(parameter, 0) + 1
        if parameter in self._seals:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before step(). "
                "Raise it to accumulate gradients, or call zero_grad() to drop them."
            )
        if seen < self.passes:
            return
        grad = self._gradient(parameter)
        self._seals[parameter] = grads.seal(grad)
        if self._overlaps and grad is not None and not grad.is_sparse:
            index = self._bucket_of[parameter]
            self._ready[index] = self._ready.get(index, 0) + 1
            if self._ready[index] == len(self._buckets[index]):
                self._launch(index, self._buckets[index])

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        grad = placeholders.real_gradient(parameter)
        stays_sparse = self._rule.op in sparse.SPARSE_OPS and not self._rule.sparse_as_dense
        if grad is not None and grad.is_sparse and not stays_sparse:
            parameter.grad = grad = grad.to_dense()
        return grad

    def _launch(self, index: int, parameters: Sequence[Tensor]) -> None:
        """Not in place: the gradients stay as they are, so that an edit to them can be noticed."""
        pairs = [self._rule.compression.compress(grads.dense_gradient(p)) for p in parameters]
        self._spent.pop(index, None)
        handle = start(TORCH, self._rule.call(self.name(index)), [tensor for tensor, _ in pairs])
        self._launches[index] = _Launch(parameters, [context for _, context in pairs], handle)

    def _start_in_place(self, index: int, parameters: Sequence[Tensor]) -> Handle:
        own = [parameter.grad for parameter in parameters]
        for grad in own:
            placeholders.unmark(grad)  # type: ignore[arg-type]
        return start(TORCH, self._rule.call(self.name(index)), own, in_place=True)

    @torch.no_grad()
    def finish_round(self, discarding: bool) -> None:
        """Collective. Leaves reduced gradients in the parameters, unless `discarding`."""
        try:
            census = self._take_census(discarding)
            if census.discarding or census.edited:
                self._drain(census)
                _check_agreement(census)
            else:
                self._reduce(census)
        finally:
            self.abandon_round()

    def _take_census(self, discarding: bool) -> Census:
        edited = not discarding and grads.any_edited(self._seals)
        launched = [index in self._launches for index in range(len(self._buckets))]
        own = [self._gradient(parameter) for parameter in self._bucket_of]
        return take_census(self.name("census"), self._rule, discarding, edited, launched, own)

    def _drain(self, census: Census) -> None:
        """Completes what any rank has started, so that none of it meets the next round."""
        for index, bucket in enumerate(self._buckets):
            if census.launched[index] and index not in self._launches:
                self._launch(index, bucket)
        for launch in self._launches.values():
            launch.handle.wait()

    def _reduce(self, census: Census) -> None:
        dense = {parameter for parameter, ranks in zip(self._bucket_of, census.dense) if ranks}
        late = {
            index: used
            for index, bucket in enumerate(self._buckets)
            if index not in self._launches and (used := [p for p in bucket if p in dense])
        }
        if late and self._uncompressed and grads.are_apart(dense):
            wait_for_all(self._start_in_place(index, used) for index, used in late.items())
        else:
            for index, used in late.items():
                self._launch(index, used)
        gathering = {}
        for number, (parameter, dims) in enumerate(zip(self._bucket_of, census.sparse_dims)):
            if parameter in dense:
                continue
            if dims:
                self.sparse_dims[parameter] = dims
                gathering[parameter] = self._start_sparse(parameter, number, census.present)
            else:
                placeholders.provide(parameter, self.sparse_dims.get(parameter, 0))
        compression = self._rule.compression
        # All before any is stored, as gradients may share memory with one that is still being read.
        self._spent.update({index: op.handle.wait() for index, op in self._launches.items()})
        for index, (parameters, contexts, _) in self._launches.items():
            for parameter, context, result in zip(parameters, contexts, self._spent[index]):
                restored = compression.decompress(result, context)
                grads.store(parameter, restored, may_take=restored is result)
        for parameter, pending in gathering.items():
            parameter.grad = pending()

    def _start_sparse(self, parameter: Tensor, number: int, present: int) -> sparse.Pending:
        grad, process_set = placeholders.real_gradient(parameter), self._rule.process_set
        if grad is None:
            grad = sparse.sparse_zeros(parameter, self.sparse_dims[parameter])
        everyone = present == process_set.size()
        reduce = sparse.sparse_allreduce_async if everyone else sparse.reduce_densely
        return reduce(grad, self.name(f"sparse.{number}"), self._rule.op, process_set)


def _on_gradient(reference: weakref.ref[GradientReducer], parameter: Tensor) -> None:
    """A weak reference, so that a parameter does not keep a dropped optimizer at work."""
    if reducer := reference():
        reducer.on_gradient(parameter)


def _remove_hooks(hooks: dict[Tensor, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


def _check_agreement(census: Census) -> None:
    if 0 < census.discarding < census.present:
        raise HorovodInternalError(
            f"{census.discarding} of {census.present} ranks dropped unreduced gradients with "
            "zero_grad() while the others went on to reduce theirs. Every rank must make the same "
            "calls to backward(), zero_grad() and step()."
        )
    if census.edited:
        raise HorovodInternalError(
            "Gradients were changed after backward() but before they were reduced. Call "
            "optimizer.synchronize() before clipping or unscale_(), then step() inside "
            "`with optimizer.skip_synchronize():`."
        )
