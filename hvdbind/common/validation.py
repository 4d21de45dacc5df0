"""Horovod's rules for the arguments of a collective, and warnings about a program's calls."""

from __future__ import annotations

import inspect
import math
import operator
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from hvdbind.contract.engine import Members
from hvdbind.contract.framework import Spec
from hvdbind.contract.ops import ITEM_BYTES, OP_NAMES, OPS_OF, REDUCESCATTER, Adasum, Average, Sum

_IN_BETWEEN = {"hvdbind", "torch", "tensorflow", "keras", "tf_keras", "mxnet", "jax", "contextlib"}


class RefusedArgument(ValueError, RuntimeError):
    """Horovod leaves this check to its core, so programs written for torch catch a RuntimeError."""


def resolve_op(op: int | None, average: bool | None) -> int:
    """The reduce op, from `op` or from the older `average` keyword."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("The op parameter supersedes average. Pass only one of them.")
    warn_caller("`average` is deprecated; pass `op` instead.", DeprecationWarning)
    return Average if average else Sum


def is_empty(group: Any) -> bool:
    """Outside torch, Horovod answers an empty group with an empty list."""
    return isinstance(group, (list, tuple)) and not group


def check_name(name: Any) -> None:
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string or None, not {name!r}.")


def check_dtypes(specs: Sequence[Spec]) -> None:
    for dtype, _, _ in specs:
        if dtype not in ITEM_BYTES:
            raise ValueError(f"Collectives do not take {dtype}, only {', '.join(ITEM_BYTES)}.")


def check_reduction(
    kind: str, specs: Sequence[Spec], op: int, prescale: float, postscale: float
) -> None:
    if op not in OP_NAMES or (op == Adasum and kind == REDUCESCATTER):
        valid = (n for o, n in OP_NAMES.items() if o != Adasum or kind != REDUCESCATTER)
        raise RefusedArgument(f"{kind} takes one of hvd.{', hvd.'.join(valid)} as op, not {op!r}.")
    scaled = prescale != 1 or postscale != 1
    if scaled and not math.isfinite(prescale * postscale):
        raise ValueError(f"Scale factors must be finite, not {prescale} and {postscale}.")
    for dtype, _, _ in specs:
        if op not in OPS_OF[dtype]:
            valid = (OP_NAMES[other] for other in OPS_OF[dtype])
            raise RefusedArgument(
                f"{OP_NAMES[op]} is undefined for {dtype}. Use {', '.join(valid)}."
            )
        if scaled and dtype == "bool":
            raise ValueError("bool tensors cannot be scaled. Cast them to a number type first.")


def check_has_rows(kind: str, specs: Sequence[Spec]) -> None:
    if not all(shape for _, shape, _ in specs):
        raise RefusedArgument(
            f"{kind} works along the first dimension, and a scalar (rank-zero) tensor has none. "
            "Reshape it to one element."
        )


def parse_root(root_rank: Any, members: Members) -> int:
    try:
        root = operator.index(root_rank)
    except TypeError:
        raise TypeError(f"root_rank must be an integer, not {root_rank!r}.") from None
    if root not in members.ranks:
        raise RefusedArgument(
            f"Invalid root rank {root}: root_rank must be one of the global ranks "
            f"{list(members.ranks)}."
        )
    return root


def parse_peer(
    argument: str, value: Any, members: Members, rank: int, may_be_own: bool = False
) -> int:
    try:
        peer = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}.") from None
    if peer not in members.ranks or (peer == rank and not may_be_own):
        which = "None or one" if may_be_own else "another"
        raise ValueError(
            f"{argument} must be {which} of the global ranks {list(members.ranks)}, not {peer}."
        )
    return peer


def parse_splits(splits: Any, rows: int, members: Members) -> tuple[int, ...]:
    size = len(members.ranks)
    try:
        listed = splits.asnumpy() if hasattr(splits, "asnumpy") else splits  # MXNet's
        listed = listed.tolist() if hasattr(listed, "tolist") else listed
        counts = () if listed is None else tuple(map(operator.index, listed))
    except TypeError:
        raise ValueError(f"splits must be a flat sequence of integers, not {splits!r}.") from None
    if not counts:
        if rows % size:
            raise ValueError(
                f"Without splits, the first dimension ({rows}) must be a multiple of the number "
                f"of ranks ({size})."
            )
        return (rows // size,) * size
    if len(counts) != size or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"splits needs {size} counts, none negative, that sum to at most the first dimension "
            f"({rows}), but it is {list(counts)}."
        )
    return counts


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """The warning points at the program's own line, however deep our calls go."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    level = next((n for n, name in enumerate(packages, 1) if name not in _IN_BETWEEN), 1)
    warnings.warn(message, category, stacklevel=level)
