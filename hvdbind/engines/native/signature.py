"""What the ranks must agree on for an op, and the short id that stands for it."""

from __future__ import annotations

from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from hvdbind.contract.engine import EQUAL_ROWS, Submission
from hvdbind.contract.framework import Spec
from hvdbind.contract.ops import ALLGATHER, ALLTOALL, Sum
from hvdbind.control.wire_format import pack

ANY_ROWS = -1  # stands for the first dimension where that may differ


class Signature(NamedTuple):
    kind: str
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    change: str = ""  # of the process sets
    structure: str = ""
    specs: tuple[Spec, ...] = ()

    @classmethod
    def of(cls, submission: Submission) -> Signature:
        kind, specs = submission.kind, submission.specs
        if kind in (ALLGATHER, ALLTOALL) and not submission.hints.get(EQUAL_ROWS):
            specs = tuple(Spec(dtype, (ANY_ROWS, *shape[1:]), at) for dtype, shape, at in specs)
        return cls(
            submission.purpose or kind, submission.op, submission.prescale, submission.postscale,
            submission.root, structure=submission.structure, specs=specs,
        )  # fmt: skip

    def flatten(self) -> tuple[Any, ...]:
        return (*self[:-1], tuple(map(tuple, self.specs)))

    @classmethod
    def restore(cls, fields: tuple[Any, ...]) -> Signature:
        flat = cls(*fields)
        return flat._replace(specs=tuple(map(Spec._make, flat.specs)))


@lru_cache(maxsize=256)
def plan_id(signature: Signature) -> bytes:
    """A digest is never reused, so no rank need know which plans another one still has."""
    return blake2b(pack(signature.flatten()), digest_size=16).digest()
