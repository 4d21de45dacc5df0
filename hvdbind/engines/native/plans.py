"""What the core must know in order to make a plan for a submission."""

from __future__ import annotations

import json
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Callable, NamedTuple

import numpy as np

from hvdbind.contract.engine import RESULT_ROWS, Place, Submission
from hvdbind.contract.framework import Spec, Tensor, UnscheduledFramework, summarize
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLTOALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
    Average,
    Reduction,
    Sum,
    mask_of,
    scattered_rows,
)

ANY_ROWS = -1  # stands for the first dimension where that may differ


class Signature(NamedTuple):
    """What the ranks must agree on for an op."""

    kind: str
    op: int
    prescale: float
    postscale: float
    root: int
    change: str  # of the process sets
    structure: str
    specs: Sequence[Spec]

    @classmethod
    def read(cls, text: str) -> Signature:
        flat = cls(*json.loads(text))
        return flat._replace(specs=list(map(Spec.of, flat.specs)))


class Input(NamedTuple):
    nbytes: int
    row_bytes: int
    how: Reduction


class Result(NamedTuple):
    spec: Spec
    nbytes: int


_RECEIVED = Input(0, 0, Reduction("uint8", Sum))  # for a tensor that only the root knows

Stage = Callable[["Description", Sequence[Tensor], bool], Any]


class Description:
    """The core reads these attributes once, and calls the methods for what is out of the ordinary.

    In a scatter or a message only the root knows the tensor, and its `header` tells the others.
    """

    # All members are on one host, and data in their requests would cross to the matcher's and back.
    spares_the_link = False

    def __init__(
        self, submission: Submission, place: Place, stage: Stage, change: str = "", header: str = ""
    ) -> None:
        """`stage` makes a Staging for tensors that the core cannot reach by itself."""
        self.submission = submission._replace(tensors=())
        self.framework = framework = submission.framework
        self.kind, self.root, self.specs = submission.kind, submission.root, submission.specs
        self.is_named, self.in_place = submission.named, submission.in_place
        self.ranks, self.flag = submission.members.ranks, submission.flag
        self.member = self.ranks.index(place.rank)
        self.members = 0 if len(self.ranks) == place.size else mask_of(self.ranks)
        self._stage = stage

        is_root = place.rank == self.root
        self.motion = self.kind
        if self.kind == SEND:
            self.motion = BROADCAST if submission.same_shapes else SCATTER
        self.has_result = {SEND: not is_root, REDUCE: is_root, GATHER: is_root}.get(
            self.kind, self.kind == SCATTER or bool(self.specs)
        )
        self.header = self.specs[0].encode() if self.motion == SCATTER and is_root else header
        self.rows = self._own_rows()
        self.inputs = list(map(self._input, self.specs)) or [_RECEIVED] * (self.motion == SCATTER)
        self.signature = json.dumps(self._signature(change))
        self.summary = summarize(self.specs)
        # A digest is never reused, so no rank need know which plans another one still has.
        self.digest = blake2b(self.signature.encode(), digest_size=16).digest()

        self.reader = framework.reader
        self.may_share_memory = isinstance(framework, UnscheduledFramework)
        self.reserves_early = submission.same_shapes or not framework.allocates_once
        self.is_assisted = self.may_share_memory and any(s.device != "cpu" for s in self.specs)
        self.may_be_assisted = (
            isinstance(framework, UnscheduledFramework)
            and self.motion == SCATTER
            and framework.can_use_cuda()
        )
        is_known = self.specs and self.has_result and not self.in_place
        self.expected = self.results(self._likely_rows(), self.header) if is_known else []

    def _own_rows(self) -> Sequence[int]:
        if self.motion in (ALLGATHER, GATHER):
            return [spec.shape[0] for spec in self.specs]
        if self.kind == SEND and self.header:  # all of a message is one row
            return [int(rank != self.root) for rank in self.ranks]
        return self.submission.splits

    def _input(self, spec: Spec) -> Input:
        given = self.submission
        divisor = len(self.ranks) if given.op == Average else 1
        how = Reduction(spec.dtype, given.op, given.prescale, given.postscale, divisor)
        return Input(spec.nbytes, (spec if self.kind == SEND else spec.with_rows(1)).nbytes, how)

    def _signature(self, change: str) -> Signature:
        given, specs = self.submission, self.specs
        if self.motion == SCATTER:
            specs = ()
        elif self.motion in (ALLGATHER, GATHER, ALLTOALL) and not given.same_shapes:
            specs = tuple(spec.with_rows(ANY_ROWS) for spec in specs)
        scales = given.prescale, given.postscale
        return Signature(self.kind, given.op, *scales, self.root, change, given.structure, specs)

    def _likely_rows(self) -> Sequence[int]:
        """Those of the results, if every member's input is like ours."""
        if (rows := self.submission.hints.get(RESULT_ROWS)) is not None:
            return [rows]
        if self.motion in (ALLGATHER, GATHER):
            return [rows * len(self.ranks) for rows in self.rows]
        senders = len(self.ranks) if self.motion == ALLTOALL else 1
        return [rows * senders for rows in self.rows[self.member :][:1]]

    def results(self, rows: Sequence[int], header: str) -> list[Result]:
        """In host memory. `rows` has their first dimensions, where those depend on the others."""
        specs = [Spec.decode(header)] if self.motion == SCATTER else list(self.specs)
        if self.kind == REDUCESCATTER:
            rows = [scattered_rows(spec.shape[0], self.member, len(self.ranks)) for spec in specs]
        if self.kind in (REDUCESCATTER, ALLGATHER, GATHER, ALLTOALL, SCATTER):
            specs = list(map(Spec.with_rows, specs, rows))
        return [Result(Spec(spec.dtype, spec.shape, "cpu"), spec.nbytes) for spec in specs]

    def prototype(self, spec: Spec, with_shape: bool = False) -> Tensor:
        """A tensor that results are made like."""
        return self.framework.empty(spec if with_shape else spec._replace(shape=(0,)))

    def place(self, result: Tensor, header: str) -> Tensor:
        """Moves a result to the kind of device that the root's tensor is on."""
        device = Spec.decode(header).device
        if device == "cpu" or not self.may_share_memory:
            return result
        spec = self.framework.describe(result, False)._replace(device=device)
        return self.framework.deliver(result, self.framework.empty(spec), True)

    def counts(self, received: Sequence[int]) -> Tensor:
        """The rows that each member of an alltoall has sent here, which are its second result."""
        dtype = np.int32 if max(received) <= np.iinfo(np.int32).max else np.int64
        return self.framework.from_numpy(np.array(received, dtype))

    def stage(self, tensors: Sequence[Tensor], blocking: bool) -> Any:
        return self._stage(self, tensors, blocking)
