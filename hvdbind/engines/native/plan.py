"""All that does not change between the ops of one form, worked out once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Callable, NamedTuple

from hvdbind.contract.engine import Handle, Submission
from hvdbind.contract.framework import Tensor
from hvdbind.contract.messages import EVERYONE, UNNAMED, Aliasing, Key, Request
from hvdbind.contract.ops import ALLREDUCE, BARRIER, BROADCAST, ITEM_BYTES, SEND, Adasum, Average
from hvdbind.contract.transport import Reduction
from hvdbind.control.naming import mask_of
from hvdbind.control.tree.merger import combiner_for
from hvdbind.control.wire_format import pack, split_at_name
from hvdbind.engines.native.aliasing import MemoryInUse
from hvdbind.engines.native.gpu.operation import GpuOperation
from hvdbind.engines.native.gpu.router import Router
from hvdbind.engines.native.operation import Operation, TensorOperation
from hvdbind.engines.native.progress import Progress
from hvdbind.engines.native.signature import Signature, plan_id

WITH_SCHEDULERS = ("tensorflow", "mxnet", "jax", "xla")  # which keep apart ops that share memory


class Runtime(NamedTuple):
    """What the plans of a job share."""

    progress: Progress
    memory: MemoryInUse
    gpus: Callable[[], Router]

    def members(self, ranks: tuple[int, ...]) -> int:
        return EVERYONE if len(ranks) == self.progress.size else mask_of(ranks)


class Plan:
    def __init__(self, submission: Submission, runtime: Runtime) -> None:
        self.framework, self.kind = submission.framework, submission.kind
        self.specs, self.in_place = submission.specs, submission.in_place
        self.root, self.splits, self.flag = submission.root, submission.splits, submission.flag
        self.members, self.ranks = submission.members, submission.members.ranks
        self.mask = runtime.members(self.ranks)
        self.signature = Signature.of(submission)
        self.scope = self.signature.kind if submission.named else UNNAMED
        self.id = plan_id(self.signature)
        self.sizes = [prod(shape) * ITEM_BYTES[dtype] for dtype, shape, _ in self.specs]
        self.nbytes = sum(self.sizes)
        divisor = len(self.ranks) if submission.op == Average else 1
        rest = submission.op, submission.prescale, submission.postscale, divisor
        by_dtype = {dtype: Reduction(dtype, *rest) for dtype in {spec.dtype for spec in self.specs}}
        self.reductions = [by_dtype[spec.dtype] for spec in self.specs]
        self.rank = runtime.progress.rank
        self.has_no_result = submission.purpose == SEND and self.root == self.rank
        self._runtime, self._progress = runtime, runtime.progress
        self._scheduled = self.framework.name in WITH_SCHEDULERS
        is_cuda = self.framework.name == "torch" and any(s.device == "cuda" for s in self.specs)
        self._router = runtime.gpus() if is_cuda else None
        if self._router:
            self.framework = self._router.library.staging(self.framework)
        is_plain_sum = self.kind == ALLREDUCE and submission.op != Adasum and len(by_dtype) == 1
        self.combine = combiner_for(self.reductions[0]) if is_plain_sum else None
        payload_limit = self._progress.payload_limit(len(self.ranks), bool(self.combine))
        self.has_payload = is_plain_sum and self.nbytes <= payload_limit
        is_simple = is_plain_sum or self.kind in (BROADCAST, BARRIER)
        is_single_on_host = len(self.specs) <= 1 and not is_cuda and self._progress.on_one_host
        self._runs_in_c = is_simple and is_single_on_host and not self.flag
        root_index = self.ranks.index(self.root) if self.kind == BROADCAST else 0
        self.rule: Reduction | int = self.reductions[0] if is_plain_sum else root_index

    def start(self, tensors: Sequence[Tensor], name: str, blocking: bool) -> Handle:
        if blocking and self._runs_in_c and (handle := self._run_in_c(tensors, name)):
            return handle
        progress, in_use, _ = self._runtime
        may_share = not self._scheduled and (not blocking or len(tensors) > 1 or in_use)
        operation = self.operation(name, tensors, in_use if may_share else None)
        if operation.is_aliased:
            progress.announce(Aliasing())
        try:
            progress.submit(operation, blocking, self._scheduled)
        except ValueError:
            operation.release()
            raise
        return operation

    def operation(
        self, name: str, tensors: Sequence[Tensor], memory: MemoryInUse | None
    ) -> Operation:
        key, drive = Key(self.mask, self.scope, name), self._progress.drive
        if self.kind == BARRIER:
            return Operation(key, self.signature, drive)
        if self._router:
            return GpuOperation(self, key, tuple(tensors), drive, memory, self._router)
        return TensorOperation(self, key, tuple(tensors), drive, memory)

    def _run_in_c(self, tensors: Sequence[Tensor], name: str) -> Handle | None:
        """Posts, matches and moves in one call, if this rank is idle and its peers come at once.

        The message is the one that an operation would send, so an operation can take over from
        it. None means that nothing was sent. A barrier runs as a broadcast of no bytes.
        """
        framework, in_place, start, end = self.framework, self.in_place, 0, 0
        has_result = tensors and not self.has_no_result
        if tensors:
            source = target = framework.stage(tensors[0])
            start = end = framework.address(source)
        if has_result and not in_place:
            target = framework.allocate(source, self.specs[0].shape)
            end = framework.address(target)
        head, tail = self._message
        message, span = head + pack(name) + tail, (start, end, self.nbytes)
        outcome = self._progress.attempt(self, name, message, span, tensors)
        if outcome is not True:
            return outcome or None
        finished = _Finished()
        finished.results = [framework.deliver(target, tensors[0], in_place)] if has_result else []
        return finished

    @cached_property
    def _message(self) -> tuple[bytes, bytes]:
        """A lone request's bytes before its name, and after it up to its payload."""
        payload = bytes(self.nbytes) if self.has_payload else None
        return split_at_name(self.request(Key(self.mask, self.scope, ""), None, payload))

    def request(self, key: Key, own: object, payload: bytes | None) -> Request:
        """`own` is what the other members must know of this rank's tensors."""
        values = {self.rank: own} if own else None
        combine = None if payload is None else self.combine
        return Request(key, self.signature.kind, self.id, values, combine, None, payload)


class _Finished:
    __slots__ = ("results",)
    results: list[Tensor]
    is_flagged = False  # since every member sent the same message

    def poll(self) -> bool:
        return True

    def wait(self) -> list[Tensor]:
        return self.results
