"""The sums of gradients that an optimizer's state holds between the passes of one step.

Each rank has its own, and the step uses only their total. So their mean can stand for each of them
where all ranks are to get one state.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.jax import trees
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.mpi_ops import apply_to_leaves
from hvdbind.jax.optimizer import AccumulatingState


class Round(NamedTuple):
    """What ours and `optax.MultiSteps` both keep."""

    steps: Any
    passes: Any  # since the last of the steps
    sums: Any

    @classmethod
    def of(cls, state: Any) -> Round:
        if isinstance(state, AccumulatingState):
            return cls(0, state.passes, state.sums)
        return cls(state.gradient_step, state.mini_step, state.acc_grads)


def _accumulates(node: Any) -> bool:
    multi_steps = getattr(sys.modules.get("optax"), "MultiStepsState", ())
    return isinstance(node, (AccumulatingState, multi_steps))


def find(tree: Any) -> dict[str, Round]:
    """The rounds in a tree, by their paths."""
    found = trees.named_leaves(tree, _accumulates).items()
    return {path: trees.read(Round.of(node)) for path, node in found if _accumulates(node)}


def progress(rounds: dict[str, Round]) -> dict[str, Any]:
    """How far each has come, of those that are under way."""
    return {
        path: (np.asarray(each.steps).tolist(), np.asarray(each.passes).tolist())
        for path, each in rounds.items()
        if np.any(each.passes)
    }


def pooled(tree: Any, own: dict[str, Round], process_set: ProcessSet = global_process_set) -> Any:
    """Returns `tree` with the mean of the members' `own` sums in each round that is under way.

    `tree` has no cells, and is equally far on all members. One whose own round is at another point,
    as a new worker's is, does not count.
    """

    def pool(path: Any, node: Any) -> Any:
        if not (_accumulates(node) and (is_tracing() or np.any(Round.of(node).passes))):
            return node
        sums = _mean(Round.of(node), own.get(keystr(path)), process_set)
        field = "sums" if isinstance(node, AccumulatingState) else "acc_grads"
        return node._replace(**{field: sums})

    return jax.tree.map_with_path(pool, tree, is_leaf=_accumulates)


def _mean(shared: Round, own: Round | None, process_set: ProcessSet) -> Any:
    call = Call(ALLREDUCE, None, process_set, op=Sum)
    counts = jnp.all((own.steps == shared.steps) & (own.passes == shared.passes)) if own else False
    members = apply_to_leaves(call, jnp.int32(counts))

    def mean(like: Any, part: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(like), jnp.inexact):
            return like
        share = jnp.where(counts, part / members, 0).astype(jnp.result_type(like))
        total = apply_to_leaves(call, share)
        return total if isinstance(like, jax.Array) else np.asarray(total, np.result_type(like))

    return jax.tree.map(mean, shared.sums, (own or shared).sums)
