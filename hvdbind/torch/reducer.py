"""Reduces a torch optimizer's gradients, beginning during the backward pass.

A parameter's hook only notes its gradient. The rest is done for a whole bucket, once this rank has
all of it or the pass has ended. Its op starts then, unless overlap does not pay.

A peer may lack some of those gradients, so every round ends with a status, after which all ranks
start whatever they have not yet. A bucket's op carries the gradients that are dense on some rank.
If one rank started early that is all of them, so the early op and the late ones match.

A bucket is stale if its gradients were cleared or added to after it started, as under reentrant
checkpointing. All ranks then see that op through, ignore its result and start it again.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvdbind.bootstrap.gpu_neighbours import has_nccl_group
from hvdbind.common import job
from hvdbind.common.collectives import start, wait_for_all
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.recovery import accumulators
from hvdbind.common.snapshots import instances
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import Average
from hvdbind.torch import gradients, sparse
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import Packed, Packer, agree_on_layouts, plan_buckets
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.edits import Seal
from hvdbind.torch.finite import Sentry
from hvdbind.torch.parameters import Groups, checksum, measure, parameters_of, shape_of
from hvdbind.torch.passes import Pass, Passes, Streams, count_pass, is_nested
from hvdbind.torch.techniques.plain import Technique
from hvdbind.training.buckets import NamePrefix
from hvdbind.training.reducer import (
    ABSENT,
    DENSE,
    Progress,
    Reducer,
    Status,
    sparse_dimensions,
    sparse_form,
)
from hvdbind.training.rules import GradientRule, overlap_pays

TOO_MANY_PASSES = (
    "Gradients were computed more than backward_passes_per_step times before step(). "
    "Raise it to accumulate gradients, or call zero_grad() to drop them."
)
IN_DDP = (
    "This model is in DistributedDataParallel (DDP), which reduces its gradients, and its "
    "optimizer is a hvd.DistributedOptimizer, which would reduce them again. Use only one of them: "
    "give DDP a plain optimizer, or train the model without DDP."
)

_reducers: weakref.WeakSet[GradientReducer] = weakref.WeakSet()
_current_pass = torch._C._current_graph_task_id


class _Op(NamedTuple):
    packed: Packed
    handle: Handle


class _Bucket:
    """Parameters that are reduced together, and what this round has seen of each, by position."""

    def __init__(self, number: int, parameters: Sequence[Tensor], rule: GradientRule) -> None:
        self.number = number
        self.parameters = parameters
        self.packer = Packer(rule)
        self.starts_early = True  # until its gradients change once they are due
        self.begin_round()

    def begin_round(self) -> None:
        self.arrived: dict[int, Tensor] = {}  # the gradients that are not counted yet
        self.passes: dict[int, Passes] = {}
        self.due: set[int] = set()  # which have had all their passes, and are sealed
        self.awaited = len(self.parameters)  # the arrivals that complete it
        self.has_sparse = False
        self.seal = Seal(self.parameters)

    def take_arrivals(self) -> dict[int, Tensor]:
        """A hook holds no lock, so one on another thread may add to them meanwhile."""
        taken = self.arrived.copy()
        for position in taken:
            del self.arrived[position]
        return taken

    @property
    def is_whole(self) -> bool:
        return len(self.due) == len(self.parameters) and not self.has_sparse


class GradientReducer:
    def __init__(
        self, names: dict[Tensor, str], groups: Any, technique: Technique, passes: int,
        needs_sparse: bool,
    ) -> None:  # fmt: skip
        """`needs_sparse` is for an optimizer that refuses dense gradients."""
        self.passes, self._technique, self._needs_sparse = passes, technique, needs_sparse
        self.rule = rule = technique.rule
        technique.rounds = weakref.proxy(self)
        # Whether the last round came with no backward pass, and so perhaps before the gradients.
        # It is true only where reducing once more would do no harm.
        self.may_be_early = False
        self._names = dict(names)
        self._ranks = Reducer(rule, TORCH)
        self.sentry = Sentry(self._ranks, self._names)
        self._stays_sparse = rule.op in sparse.SPARSE_OPS and not rule.sparse_as_dense
        on_cpu = all(parameter.is_cpu for parameter in names)
        self._overlaps = rule.compression is not NoneCompressor or overlap_pays(on_cpu)
        self._buckets: list[_Bucket] = []
        self._ops: dict[_Bucket, _Op] = {}  # of this round
        self._sparse_dims: dict[Tensor, int] = {}  # of the parameters known to get sparse gradients
        self._hooks: dict[int, Any] = {}  # by the id of their parameter
        # Other optimizers of the same parameters. Nothing says which one a backward pass is for.
        self._rivals: weakref.WeakSet[GradientReducer] = weakref.WeakSet()
        self._pass = Pass()
        self._lock = threading.RLock()  # a backward pass has a thread for each device
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.abandon_round()
        self._add_buckets(plan_buckets(list(names), groups))
        self._first_buckets = len(self._buckets)
        layout = [[(names[p], shape_of(p)) for p in each.parameters] for each in self._buckets]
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
        return self.missed_a_pass or any(each.passes or each.arrived for each in self._buckets)

    def has_company(self) -> bool:
        """Whether a pass may be meant for another optimizer, as in a GAN, and so is no mistake."""
        return len(_reducers) > 1

    def name(self, part: object) -> str:
        return f"gradients.{self._prefix.use()}.{part}"

    # The parameters.

    def buckets(self) -> list[Sequence[Tensor]]:
        return [bucket.parameters for bucket in self._buckets]

    def _track(self, groups: Groups) -> None:
        """Takes in parameters that were added or unfrozen since the last call."""
        if self._hooks.keys() >= {id(p) for group in groups for p in group["params"]}:
            return
        added = [parameter for parameter in parameters_of(groups) if parameter not in self._names]
        for parameter in added:
            self._names[parameter] = f"noname.{len(self._names)}"
        self._add_buckets(plan_buckets(added))

    def _add_buckets(self, added: list[Sequence[Tensor]]) -> None:
        for parameters in added:
            self._buckets.append(_Bucket(len(self._buckets), parameters, self.rule))
        for other in list(_reducers) if added else ():
            if other is not self and not set(other._names).isdisjoint(self._names):
                other._rivals.add(self)
                self._rivals.add(other)
        with torch._C.DisableTorchFunctionSubclass():  # or a lazy parameter would refuse the hook
            for bucket in self._buckets:
                for position, each in enumerate(bucket.parameters):
                    if each.requires_grad and id(each) not in self._hooks:
                        hook = partial(self._on_gradient, weakref.ref(self), bucket, position)
                        self._hooks[id(each)] = each.register_post_accumulate_grad_hook(hook)

    def start_over(self) -> None:
        """For a rollback. Unless a reset follows, the buckets that have started are now stale.

        It may remove parameters. The next round takes in again the added ones that are left.
        """
        while len(self._buckets) > self._first_buckets:
            for parameter in self._buckets.pop().parameters:
                del self._names[parameter]
                if hook := self._hooks.pop(id(parameter), None):
                    hook.remove()
        started = {bucket: op for bucket, op in self._ops.items() if bucket in self._buckets}
        self.abandon_round()
        self._ops = started
        for bucket in started:
            bucket.starts_early = False

    def abandon_round(self) -> None:
        self.missed_a_pass = False  # which can only be one from before there were hooks
        self._streams = Streams()
        while self._ops:
            self._ops.popitem()[0].packer.let_go()
        for bucket in self._buckets:
            bucket.begin_round()

    # The backward pass.

    @staticmethod
    @eager_only
    def _on_gradient(
        reference: weakref.ref[GradientReducer], bucket: _Bucket, position: int, parameter: Tensor
    ) -> None:
        """The hook. Its reference is weak, so that a dropped optimizer does not stay at work."""
        if not (self := reference()) or (grad := parameter.grad) is None:
            return
        if _current_pass() != self._pass.number or grad.is_cuda:
            self._note_pass_and_stream(grad)
        bucket.arrived[position] = grad
        if self._overlaps and len(bucket.arrived) >= bucket.awaited:
            with self._lock:
                self._count([bucket], is_strict=True)

    def _note_pass_and_stream(self, grad: Tensor) -> None:
        with self._lock:
            if _current_pass() != self._pass.number:
                self._begin_pass()
            if grad.is_cuda:
                self._streams.note(grad)

    def _begin_pass(self) -> None:
        self._count(self._buckets)  # what a pass around this one has brought, or one that failed
        self._pass = Pass(_current_pass(), self.pending and is_nested())
        torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    @eager_only
    def _end_pass(self) -> None:
        with self._lock:
            self._count(self._buckets, is_strict=True)

    def _count(self, buckets: Iterable[_Bucket], is_strict: bool = False) -> None:
        are_excessive = [self._count_arrivals(bucket) for bucket in buckets if bucket.arrived]
        if is_strict and any(are_excessive) and not self.has_company():
            raise AssertionError(TOO_MANY_PASSES)

    def _count_arrivals(self, bucket: _Bucket) -> bool:
        """Seals those that are due, and may start the op. Returns whether any has had too many."""
        arrived = bucket.take_arrivals()
        gradients.unmark(*arrived.values())
        again, passes, due = bucket.due.intersection(arrived), bucket.passes, {}
        if again:
            bucket.starts_early = False
        for position, grad in arrived.items():
            if grad.is_sparse and not self._stays_sparse:
                grad = bucket.parameters[position].grad = grad.to_dense()
            elif grad.is_sparse:
                bucket.has_sparse = True
            seen = passes[position] = count_pass(passes.get(position), grad, self._pass)
            if seen.cleared:
                self._note_bypass(bucket.parameters[position])
            if seen.total >= self.passes or position in again:
                due[position] = grad
        if due:
            self._seal(bucket, due)
        return any(passes[position].exact for position in again)

    def _seal(self, bucket: _Bucket, due: dict[int, Tensor]) -> None:
        bucket.due.update(due)
        bucket.awaited = len(bucket.parameters) - len(bucket.due) or len(bucket.parameters)
        self._streams.follow()
        if self._overlaps and bucket.is_whole and self._may_start_early(bucket):
            packed = self._technique.pack(bucket, bucket.parameters, None)
            self._start(bucket, packed)
            bucket.seal.add(due, packed.inspection)
        else:
            bucket.seal.add(due)

    def _may_start_early(self, bucket: _Bucket) -> bool:
        """Beside the program's own NCCL group, an early op would have to go through the host."""
        would_be_staged = bucket.parameters[0].is_cuda and has_nccl_group()
        return bucket.starts_early and not would_be_staged and self._reduces_alone()

    def _start(self, bucket: _Bucket, packed: Packed, blocking: bool = False) -> Handle:
        call = packed.rule.call(self.name(bucket.number))
        call = call._replace(kind=packed.kind, structure=packed.structure)
        handle = start(TORCH, call, packed.tensors, packed.in_place, blocking)
        self._ops[bucket] = _Op(packed, handle)
        return handle

    def _note_bypass(self, parameter: Tensor) -> None:
        if self._reduces_alone():
            name = self._names[parameter]
            self._ranks.check.note_bypass(name, partial(checksum, name, parameter))

    def _reduces_alone(self) -> bool:
        """Whether these gradients are to be reduced, and by no other optimizer."""
        in_a_job = job.running and self.rule.process_set.process_set_id is not None
        return bool(in_a_job) and not self._rivals and self.rule.is_shared()

    # The end of a round.

    @torch.no_grad()
    def finish_round(self, groups: Groups, discarding: bool) -> None:
        """Collective. Leaves reduced gradients in the parameters, unless `discarding`."""
        try:
            if not self.rule.is_shared():
                return
            self._count(self._buckets)
            self._track(groups)
            status = self._exchange_status(groups, discarding)
            self._technique.check_present(status.present)
            if status.progress.discarding or status.progress.edited:
                self._drain(status.started)
                if status.progress.edited and _are_in_ddp(self._names):
                    raise HorovodInternalError(IN_DDP)
                status.check()
            else:
                self._drain(status.stale)
                self._reduce(status)
                self._agree_on_layouts()
                self.may_be_early = not status.progress.ran_backward and (
                    self.rule.op == Average or _are_blank(self._names)
                )
        finally:
            self.abandon_round()
            for rival in self._rivals:
                rival._release(self._names)
        self._ranks.conclude(self.name("check"), status.replicas)
        progress = status.progress
        self.sentry.conclude(self.name("finite"), progress.not_finite, progress.ran_backward > 0)

    def _release(self, parameters: Collection[Tensor]) -> None:
        """Another optimizer has reduced or dropped their gradients, which is no edit."""
        self._count(self._buckets)
        for bucket in self._buckets:
            for position in [p for p in bucket.passes if bucket.parameters[p] in parameters]:
                del bucket.passes[position]
                bucket.due.discard(position)
                bucket.seal.forget(position)
                bucket.starts_early = False

    def _exchange_status(self, groups: Groups, discarding: bool) -> Status:
        # A card has all of its part queued before the host first waits for it.
        changes = {} if discarding else {bucket: bucket.seal.compare() for bucket in self._buckets}
        not_finite = not discarding and self._look_for_values_not_finite()
        forms: list[int] = []
        edited = False
        for bucket in self._buckets:
            if changed := [] if discarding else changes[bucket].wait():
                bucket.starts_early = False
                edited = edited or not _are_blank(changed)
            if bucket.is_whole and not (changed or discarding):
                forms += [DENSE] * len(bucket.parameters)
            else:
                forms += map(self._form_of, bucket.parameters)
        return self._ranks.exchange(
            self.name("status"),
            forms,
            partial(measure, self._names, groups),
            Progress(discarding, self.pending, edited, not_finite),
            started=[bucket in self._ops for bucket in self._buckets],
            stale=[bucket in self._ops and not bucket.starts_early for bucket in self._buckets],
        )

    def _look_for_values_not_finite(self) -> bool:
        """The search for edits has just read most gradients."""
        suspects: list[Tensor] = []
        unseen: list[Tensor] = []
        for bucket in self._buckets:
            if bucket.seal.has_all_on_host and self.sentry.limit == math.inf:
                suspects += bucket.seal.not_finite
            else:
                unseen += bucket.parameters
        return self.sentry.look(sorted(suspects, key=self._names.__getitem__), unseen)

    def _form_of(self, parameter: Tensor) -> int:
        if (grad := gradients.real_gradient(parameter)) is None:
            return ABSENT
        return sparse_form(grad.sparse_dim()) if grad.is_sparse and self._stays_sparse else DENSE

    def _drain(self, started: Sequence[int]) -> None:
        """Completes buckets that some rank has started, so that none of them meets a later op."""
        buckets = [bucket for bucket, ranks in zip(self._buckets, started) if ranks]
        for bucket in buckets:
            if bucket not in self._ops:
                self._start(bucket, self._technique.pack(bucket, bucket.parameters, None))
        for bucket in buckets:
            self._ops[bucket].handle.wait()
            del self._ops[bucket]

    def _reduce(self, status: Status) -> None:
        forms, late, lent = iter(status.forms), [], set[int]()
        for bucket in self._buckets:
            dense = [p for p, form in zip(bucket.parameters, forms) if form == DENSE]
            if dense and bucket not in self._ops:
                late.append((bucket, self._technique.pack(bucket, dense, lent)))
        wait_for_all(self._start(bucket, packed, blocking=True) for bucket, packed in late)
        gathering = self._start_the_rest(status) if set(status.forms) != {DENSE} else []
        # All before any is stored, as gradients may share memory with one that is still being read.
        reduced = [(op.packed, op.handle.wait()) for op in self._ops.values()]
        self._ops.clear()
        self._technique.finish_round([packed.store(results) for packed, results in reduced])
        for parameter, form in zip(self._parameters(), status.forms) if self._needs_sparse else ():
            if form == DENSE:
                parameter.grad = gradients.dense_gradient(parameter).to_sparse(1)
        for parameter, pending in gathering:
            gradients.store(parameter, pending())

    def _agree_on_layouts(self) -> None:
        on_cards = (bucket for bucket in self._buckets if bucket.parameters[0].is_cuda)
        if new := {each.packer: each.parameters for each in on_cards if each.packer.lacks_layouts}:
            agree_on_layouts(new, self._ranks.adder(self.name("layouts")))

    def _parameters(self) -> list[Tensor]:
        """In the order of a status."""
        return [parameter for bucket in self._buckets for parameter in bucket.parameters]

    def _start_the_rest(self, status: Status) -> list[tuple[Tensor, sparse.Pending]]:
        """Starts on sparse gradients, and provides zeros for those that no rank has."""
        gathering = []
        for number, (parameter, form) in enumerate(zip(self._parameters(), status.forms)):
            if form == ABSENT:
                dims = self._sparse_dims.get(parameter, int(self._needs_sparse))
                gradients.provide(parameter, dims)
            elif form != DENSE:
                self._sparse_dims[parameter] = sparse_dimensions(form)
                gathering.append((parameter, self._start_sparse(parameter, number, status.present)))
        return gathering

    def _start_sparse(self, parameter: Tensor, number: int, present: int) -> sparse.Pending:
        grad, process_set = gradients.real_gradient(parameter), self.rule.process_set
        if grad is None:
            grad = sparse.sparse_zeros(parameter, self._sparse_dims[parameter])
        everyone = present == process_set.size()
        reduce = sparse.sparse_allreduce_async if everyone else sparse.reduce_densely
        return reduce(grad, self.name(f"sparse.{number}"), self.rule.op, process_set)


def _remove_hooks(hooks: dict[int, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


def _are_blank(parameters: Iterable[Tensor]) -> bool:
    return all(gradients.is_blank(parameter.grad) for parameter in parameters)


def _are_in_ddp(parameters: Collection[Tensor]) -> bool:
    """DDP writes its averages to the gradients as the backward pass ends, which is an edit."""
    modules = (vars(ddp).get("_modules", {}) for ddp in instances(DistributedDataParallel))
    return any(p in parameters for each in modules for m in each.values() for p in m.parameters())
