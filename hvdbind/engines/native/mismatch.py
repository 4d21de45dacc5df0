"""Puts a disagreement between ranks into words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hvdbind.contract.errors import name_ranks
from hvdbind.contract.ops import OP_NAMES
from hvdbind.engines.native.messages import ANY_ROWS, CHANGE_SETS, SIGNATURE_FIELDS, Signature


def explain_mismatch(title: str, signatures: Mapping[int, Signature | str]) -> str:
    facts = {}
    for rank, signature in sorted(signatures.items()):
        if isinstance(signature, str):
            return f"{title} failed on rank {rank}: {signature}"
        facts[rank] = _facts(signature)
    for row in zip(*facts.values()):
        holders: dict[str, list[int]] = {}
        for rank, (_, value) in zip(facts, row):
            holders.setdefault(value, []).append(rank)
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            return f"Mismatched {row[0][0]} in {title}: {sides}."
    raise AssertionError(f"unequal signatures that read alike: {signatures}")


def _facts(signature: Signature) -> Iterator[tuple[str, str]]:
    """Labelled values, such that the earlier ones decide which follow."""
    kind, *values = signature
    yield SIGNATURE_FIELDS[0], kind
    if kind == CHANGE_SETS:
        yield "request", values[0]
    if len(signature) <= len(SIGNATURE_FIELDS):
        return
    op, *values, specs = values
    yield from zip(SIGNATURE_FIELDS[1:], [OP_NAMES[op], *map(str, values)])
    yield "number of tensors", str(len(specs))
    for index, (dtype, shape, device) in enumerate(specs):
        which = f" of tensor {index}" if len(specs) > 1 else ""
        yield f"dtype{which}", dtype
        yield f"shape{which}", str(list(shape)).replace(str(ANY_ROWS), "any")
        yield f"device{which}", device
