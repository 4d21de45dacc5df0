"""Reduces an optimizer's gradients, beginning during the backward pass.

A bucket starts as soon as this rank has all of it. A peer may lack some of those gradients, so
every round ends with a status, after which all ranks start whatever they have not yet. A bucket's
op carries the gradients that are dense on some rank. If one rank started early that is all of
them, so the early op and the late ones match. Where overlap does not pay, all are late.

A bucket is stale if its gradients were cleared or added to after it started, as under reentrant
checkpointing. All ranks then see that op through, ignore its result and start it again.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import job
from hvdbind.common.collectives import start, wait_for_all
from hvdbind.common.compression import NoneCompressor
from hvdbind.contract.engine import Handle
from hvdbind.contract.ops import Average
from hvdbind.torch import grads, placeholders, replica, sparse
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import parameters_of, plan_buckets, shape_of
from hvdbind.torch.cuda_checksums import LateVerdicts
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.edits import EditDetector
from hvdbind.torch.flat import FlatBucket, can_travel_flat
from hvdbind.torch.gradient_status import GradientStatus, exchange_status
from hvdbind.torch.passes import PassEnd, Passes, Streams, count_pass
from hvdbind.training.naming import NamePrefix
from hvdbind.training.replicas import ReplicaCheck
from hvdbind.training.rounds import accumulators
from hvdbind.training.rules import GradientRule, overlap_pays

Groups = list[dict[str, Any]]  # an optimizer's `param_groups`

_reducers: weakref.WeakSet[GradientReducer] = weakref.WeakSet()


class _Launch(NamedTuple):
    parameters: Sequence[Tensor]
    handle: Handle
    store: Callable[[Sequence[Tensor], list[Tensor]], None]  # takes the parameters and the results


class GradientReducer:
    def __init__(
        self, names: dict[Tensor, str], groups: Any, rule: GradientRule, passes: int
    ) -> None:
        self.passes = passes
        self.needs_sparse = False  # whether the optimizer refuses dense gradients
        # Whether the last round came with no backward pass, and so perhaps before the gradients.
        # It is true only where reducing once more would do no harm.
        self.may_be_early = False
        self._names = dict(names)
        self._rule = rule
        self._check = ReplicaCheck(rule.process_set)
        self._uncompressed = rule.compression is NoneCompressor
        self._stays_sparse = rule.op in sparse.SPARSE_OPS and not rule.sparse_as_dense
        self._overlaps = not self._uncompressed or overlap_pays(all(p.is_cpu for p in names))
        self._buckets: list[Sequence[Tensor]] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._never_early: set[int] = set()  # buckets that have been stale
        self._sparse_dims: dict[Tensor, int] = {}  # of the parameters known to get sparse gradients
        self._hooks: dict[int, Any] = {}  # by the id of their parameter
        # Other optimizers of the same parameters. Nothing says which one a backward pass is for.
        self._rivals: weakref.WeakSet[GradientReducer] = weakref.WeakSet()
        self._had_company = False
        # The last round's results. Freed only as their bucket starts again, their memory is reused;
        # freed all at once, it would go back to the system and cost a page fault for every 4 KiB.
        self._spent: dict[int, list[Tensor]] = {}
        self._flats: dict[int, FlatBucket] = {}
        self._launches: dict[int, _Launch] = {}
        self._late_verdicts = LateVerdicts()
        self._pass_end = PassEnd()
        self._lock = threading.RLock()  # a backward pass has a thread for each device
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.abandon_round()
        self._add_buckets(plan_buckets(list(names), groups))
        self._first_buckets = len(self._buckets)
        layout = [[(names[p], shape_of(p)) for p in bucket] for bucket in self._buckets]
        self._description = layout, rule.identity()
        self._prefix: NamePrefix = self._unused_prefix() or NamePrefix(self._description)
        accumulators.add(self)
        _reducers.add(self)

    def _unused_prefix(self) -> NamePrefix | None:
        """That of an equal optimizer on the same parameters, which only some ranks may have."""
        for rival in self._rivals:
            same = rival._description == self._description and set(rival._names) == set(self._names)
            if same and not rival._prefix.is_used:
                return rival._prefix
        return None

    @property
    def pending(self) -> bool:
        """Whether a backward pass has left gradients that are not reduced."""
        self._count_arrivals()
        return bool(self._passes_seen) or self.missed_a_pass

    def is_blank(self) -> bool:
        return all(placeholders.is_blank(parameter.grad) for parameter in self._names)

    def name(self, part: object) -> str:
        return f"gradients.{self._prefix.use()}.{part}"

    def _track(self, groups: Groups) -> None:
        """Takes in parameters that were added or unfrozen since the last call."""
        if self._hooks.keys() >= {id(p) for group in groups for p in group["params"]}:
            return
        added = [p for p in parameters_of(groups) if p not in self._bucket_of]
        for parameter in added:
            self._names[parameter] = f"noname.{len(self._names)}"
        self._add_buckets(plan_buckets(added))

    def _add_buckets(self, buckets: list[Sequence[Tensor]]) -> None:
        for bucket in buckets:
            self._bucket_of.update(dict.fromkeys(bucket, len(self._buckets)))
            self._buckets.append(bucket)
        for other in list(_reducers) if buckets else ():
            if other is not self and not set(other._names).isdisjoint(self._names):
                other._rivals.add(self)
                self._rivals.add(other)
        with torch._C.DisableTorchFunctionSubclass():  # or a lazy parameter would refuse the hook
            for parameter, index in self._bucket_of.items():
                if parameter.requires_grad and id(parameter) not in self._hooks:
                    hook = partial(_on_gradient, weakref.ref(self), index)
                    self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)

    def start_over(self) -> None:
        """For a rollback. Unless a reset follows, the buckets that have started are now stale."""
        self._forget_added()
        started = {index: op for index, op in self._launches.items() if index < len(self._buckets)}
        self.abandon_round()
        self._launches = started
        self._mark_stale(chain.from_iterable(self._buckets[index] for index in started))

    def _forget_added(self) -> None:
        """A rollback may remove parameters. The next round takes in again those that are left."""
        while len(self._buckets) > self._first_buckets:
            for parameter in self._buckets.pop():
                del self._bucket_of[parameter], self._names[parameter]
                if hook := self._hooks.pop(id(parameter), None):
                    hook.remove()

    def abandon_round(self) -> None:
        self.missed_a_pass = False  # which can only be one from before there were hooks
        for index in self._launches:  # whose ops may yet write to their flat tensors
            self._flats.pop(index, None)
        self._arrived: defaultdict[int, set[int]] = defaultdict(set)  # ids, for each bucket
        self._uncounted: list[tuple[Tensor, Tensor]] = []  # with their gradients
        self._passes_seen: dict[Tensor, Passes] = {}
        self._edits = EditDetector(self._late_verdicts)
        self._streams = Streams()
        self._ready: dict[int, int] = {}
        self._launches = {}
        self._stale: set[int] = set()

    def on_gradient(self, index: int, parameter: Tensor) -> None:
        """A round's first gradients are only noted, and counted once their bucket or pass ends.

        Between two of the backward pass's own steps, that work would take three times as long.
        """
        if (grad := parameter.grad) is None:
            return
        with self._lock:
            self._pass_end.call(self._end_pass)
            if grad.is_cuda:
                self._streams.note(grad.device)
            arrived = self._arrived[index]
            if id(parameter) in arrived:
                self._count_arrivals()
                self._count(parameter, grad)
                return
            arrived.add(id(parameter))
            self._uncounted.append((parameter, grad))
            if self._overlaps and len(arrived) == len(self._buckets[index]):
                self._count_arrivals()

    @eager_only
    def _end_pass(self) -> None:
        with self._lock:
            self._count_arrivals()
            self._streams.follow()
            self._edits.record()

    def _count_arrivals(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        for parameter, grad in uncounted:
            self._count(parameter, grad)

    def _count(self, parameter: Tensor, grad: Tensor) -> None:
        placeholders.unmark(grad)
        if grad.is_sparse and not self._stays_sparse:
            parameter.grad = grad = grad.to_dense()
        seen = count_pass(self._passes_seen.get(parameter), grad)
        self._passes_seen[parameter] = seen
        if again := parameter in self._edits.watched:
            self._mark_stale([parameter])
            if seen.exact and not self.has_company():
                raise AssertionError(
                    "Gradients were computed more than backward_passes_per_step times before "
                    "step(). Raise it to accumulate gradients, or call zero_grad() to drop them."
                )
        if seen.cleared and self._reduces_alone():
            name = self._names[parameter]
            self._check.note_bypass(name, partial(replica.checksum, name, parameter))
        if seen.total < self.passes:
            return
        index = self._bucket_of[parameter]
        self._edits.watch(parameter, grad, index)
        if self._overlaps and not again and not grad.is_sparse:
            self._ready[index] = self._ready.get(index, 0) + 1
            complete = self._ready[index] == len(self._buckets[index])
            if complete and index not in self._never_early and self._reduces_alone():
                self._streams.follow()
                self._edits.record(index)
                self._launch(index, self._buckets[index])

    def has_company(self) -> bool:
        """Whether a pass may be meant for another optimizer, as in a GAN, and so is no mistake."""
        if not self._had_company and len(_reducers) > 1:
            gc.collect()  # one that was dropped does not count
            self._had_company = len(_reducers) > 1
        return self._had_company

    def _reduces_alone(self) -> bool:
        """Whether these gradients are to be reduced, and by no other optimizer."""
        in_a_job = job.running and self._rule.process_set.process_set_id is not None
        return bool(in_a_job) and not self._rivals and self._rule.is_shared()

    def _mark_stale(self, parameters: Iterable[Tensor]) -> None:
        buckets = {self._bucket_of[parameter] for parameter in parameters}
        self._stale |= buckets & self._launches.keys()
        self._never_early |= buckets

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        grad = placeholders.real_gradient(parameter)
        if grad is not None and grad.is_sparse and not self._stays_sparse:
            parameter.grad = grad = grad.to_dense()
        return grad

    def _launch(self, index: int, parameters: Sequence[Tensor]) -> None:
        """The gradients stay as they are, so that an edit to them can be noticed."""
        tensors, is_a_copy = list(map(grads.dense_gradient, parameters)), False
        if can_travel_flat(self._rule.compression, parameters):
            flat = self._flat(index, tensors)
            is_a_copy = not flat.large(tensors)
            tensors, store = flat.pack(tensors), partial(_store_flat, flat)
        else:
            tensors, contexts = map(list, zip(*map(self._rule.compression.compress, tensors)))
            store = partial(_store_compressed, self._rule.compression, contexts)
        self._spent.pop(index, None)
        handle = start(TORCH, self._rule.call(self.name(index)), tensors, in_place=is_a_copy)
        self._launches[index] = _Launch(parameters, handle, store)

    def _flat(self, index: int, gradients: list[Tensor]) -> FlatBucket:
        flat = self._flats.get(index)
        if not (flat and flat.fits(gradients)):
            flat = self._flats[index] = FlatBucket(gradients, self._rule.compression)
        return flat

    def _reduce_in_place(self, buckets: dict[int, list[Tensor]]) -> bool:
        """Declines if one of the gradients might share memory with another that is being read."""
        if self._launches:
            return False
        own = {index: list(map(grads.own_dense_gradient, used)) for index, used in buckets.items()}
        flats = {index: self._flat(index, gradients) for index, gradients in own.items()}
        large = [grad for index, flat in flats.items() for grad in flat.large(own[index])]
        if not grads.are_apart(large):
            return False
        self._flats = {i: flat for i, flat in self._flats.items() if i not in flats}  # while in use
        packed = {index: flat.pack(own[index]) for index, flat in flats.items()}
        wait_for_all(
            start(TORCH, self._rule.call(self.name(index)), tensors, True, blocking=True)
            for index, tensors in packed.items()
        )
        for index, flat in flats.items():
            flat.unpack(packed[index], own[index])
        self._flats.update(flats)
        return True

    @torch.no_grad()
    def finish_round(self, groups: Groups, discarding: bool) -> None:
        """Collective. Leaves reduced gradients in the parameters, unless `discarding`."""
        try:
            if not self._rule.is_shared():
                return
            self._count_arrivals()
            self._track(groups)
            status = self._exchange_status(groups, discarding)
            if status.discarding or status.edited or status.edited_earlier:
                self._drain(status.launched)
                status.check(self._names)
            else:
                self._drain(status.stale)
                self._reduce(status)
                self.may_be_early = not status.ran_backward and (
                    self._rule.op == Average or self.is_blank()
                )
        finally:
            self.abandon_round()
            for rival in self._rivals:
                rival._release(self._names)
        self._check.conclude(status.replicas, partial(self._rule.add_up, TORCH, self.name("check")))

    def _release(self, parameters: Iterable[Tensor]) -> None:
        """Another optimizer has reduced or dropped their gradients, which is no edit."""
        self._count_arrivals()
        shared = [parameter for parameter in parameters if parameter in self._passes_seen]
        self._mark_stale(shared)
        for parameter in shared:
            del self._passes_seen[parameter]
            self._edits.forget(parameter)

    def _exchange_status(self, groups: Groups, discarding: bool) -> GradientStatus:
        edited_earlier = self._late_verdicts.found_an_edit()
        changed = [] if discarding else self._edits.changed()
        self._mark_stale(changed)
        edited = not all(placeholders.is_blank(parameter.grad) for parameter in changed)
        indices = range(len(self._buckets))
        return exchange_status(
            self.name("status"),
            self._rule,
            discarding,
            self.pending,
            edited,
            edited_earlier,
            launched=[index in self._launches for index in indices],
            stale=[index in self._stale for index in indices],
            grads=[self._gradient(parameter) for parameter in self._bucket_of],
            replica=self._check.contribute(partial(replica.measure, self._names, groups)),
        )

    def _drain(self, started: Sequence[int]) -> None:
        """Completes buckets that some rank has started, so that none of them meets a later op."""
        indices = [index for index, ranks in enumerate(started) if ranks]
        for index in indices:
            if index not in self._launches:
                self._launch(index, self._buckets[index])
        for index in indices:
            self._launches[index].handle.wait()
            del self._launches[index]

    def _reduce(self, status: GradientStatus) -> None:
        is_dense = iter(status.dense)  # in the order of the buckets
        dense = [list(compress(bucket, is_dense)) for bucket in self._buckets]
        late = {i: used for i, used in enumerate(dense) if used and i not in self._launches}
        if not (self._uncompressed and self._reduce_in_place(late)):
            for index, used in late.items():
                self._launch(index, used)
        gathering = {}
        for number, (parameter, dims) in enumerate(zip(self._bucket_of, status.sparse_dims)):
            if status.dense[number]:
                continue
            if dims:
                self._sparse_dims[parameter] = dims
                gathering[parameter] = self._start_sparse(parameter, number, status.present)
            else:
                placeholders.provide(
                    parameter, self._sparse_dims.get(parameter, int(self.needs_sparse))
                )
        # All before any is stored, as gradients may share memory with one that is still being read.
        self._spent.update({index: op.handle.wait() for index, op in self._launches.items()})
        for index, (parameters, _, store) in self._launches.items():
            store(parameters, self._spent[index])
        self._launches.clear()
        for parameter in chain(*dense) if self.needs_sparse else ():
            parameter.grad = grads.dense_gradient(parameter).to_sparse(1)
        for parameter, pending in gathering.items():
            grads.store(parameter, pending())

    def _start_sparse(self, parameter: Tensor, number: int, present: int) -> sparse.Pending:
        grad, process_set = placeholders.real_gradient(parameter), self._rule.process_set
        if grad is None:
            grad = sparse.sparse_zeros(parameter, self._sparse_dims[parameter])
        everyone = present == process_set.size()
        reduce = sparse.sparse_allreduce_async if everyone else sparse.reduce_densely
        return reduce(grad, self.name(f"sparse.{number}"), self._rule.op, process_set)


def _store_flat(flat: FlatBucket, parameters: Sequence[Tensor], results: list[Tensor]) -> None:
    flat.unpack(results, list(map(grads.own_dense_gradient, parameters)))


def _store_compressed(
    compression: Any, contexts: list[Any], parameters: Sequence[Tensor], results: list[Tensor]
) -> None:
    for parameter, context, result in zip(parameters, contexts, results):
        grads.store(parameter, compression.decompress(result, context))


@eager_only
def _on_gradient(reference: weakref.ref[GradientReducer], index: int, parameter: Tensor) -> None:
    """A weak reference, so that a parameter does not keep a dropped optimizer at work."""
    if reducer := reference():
        reducer.on_gradient(index, parameter)


def _remove_hooks(hooks: dict[int, Any]) -> None:
    for hook in hooks.values():
        hook.remove()
