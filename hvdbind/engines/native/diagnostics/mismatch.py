"""Puts a disagreement between ranks into words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hvdbind.contract.messages import EXPLANATION, Key, Request
from hvdbind.contract.ops import OP_NAMES
from hvdbind.control.naming import lowest, name_mask, title
from hvdbind.engines.native.operation import Operation
from hvdbind.engines.native.signature import ANY_ROWS, Signature


class Explanation(Operation):
    """Follows an op whose plans differed: the lowest rank with each tells the others what it is."""

    __slots__ = ("_failed", "_plans", "_rank", "_signatures")

    is_users = False

    def __init__(self, failed: Operation, plans: dict[bytes, int], present: int, rank: int) -> None:
        scope = f"{EXPLANATION} in {failed.key.scope or 'op'}"
        super().__init__(Key(present, scope, failed.key.name), Signature(EXPLANATION))
        self._failed, self._rank = failed, rank
        self._plans = {lowest(ranks): ranks for ranks in plans.values()}
        self._signatures: dict[int, Signature] = {}

    def request(self, alone: bool) -> Request:
        own = {self._rank: self._failed.signature.flatten()} if self._rank in self._plans else None
        return super().request(alone)._replace(values=own)

    def hear(self, values: dict[int, Any]) -> None:
        self._signatures = {self._plans[r]: Signature.restore(values[r]) for r in sorted(values)}

    def conclusion(self) -> str:
        if self.error:
            return f"The ranks' arguments to {self._failed.title} differ, and {self.error}"
        first = next(iter(self._signatures.values()))
        return explain_mismatch(title(self._failed.key, first.kind), self._signatures)


class _Fact(NamedTuple):
    label: str
    value: object


def explain_mismatch(title: str, signatures: Mapping[int, Signature]) -> str:
    """Takes each signature under the mask of its ranks."""
    facts = {ranks: _facts(signature) for ranks, signature in signatures.items()}
    for row in zip(*facts.values()):
        holders: dict[str, int] = {}
        for ranks, fact in zip(facts, row):
            holders[str(fact.value)] = holders.get(str(fact.value), 0) | ranks
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {name_mask(ranks)}" for value, ranks in holders.items())
            return f"Mismatched {row[0].label} in {title}: {sides}."
    raise AssertionError(f"unequal signatures that read alike: {signatures}")


def _facts(signature: Signature) -> Iterator[_Fact]:
    """In such an order that the earlier ones decide which follow."""
    yield _Fact("collective", signature.kind)
    yield _Fact("request", signature.change)
    yield _Fact("reduce op", OP_NAMES[signature.op])
    yield _Fact("prescale_factor", signature.prescale)
    yield _Fact("postscale_factor", signature.postscale)
    yield _Fact("root rank", signature.root)
    yield _Fact("structure", signature.structure or "no nesting")
    yield _Fact("number of tensors", len(signature.specs))
    for index, spec in enumerate(signature.specs):
        which = f" of tensor {index}" if len(signature.specs) > 1 else ""
        yield _Fact(f"dtype{which}", spec.dtype)
        yield _Fact(f"shape{which}", str(list(spec.shape)).replace(str(ANY_ROWS), "any"))
        yield _Fact(f"device{which}", spec.device)
