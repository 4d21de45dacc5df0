"""`broadcast_parameters`, which carries every kind of leaf that a model or an optimizer holds."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from hvdbind.common import collectives, job
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import ALLREDUCE, BROADCAST, ITEM_BYTES, Sum
from hvdbind.jax import primitive, trees
from hvdbind.jax.adapter import JAX, as_array, to_devices
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.mpi_ops import apply_to_leaves, ops
from hvdbind.jax.optimizer import AccumulatingState

_CONSTANTS = (int, float, complex, str, bytes)


class _Array(NamedTuple):
    """What kind of array a leaf is on the root. Its values travel apart from the pickle."""

    dtype: Any
    is_numpy: bool
    is_weak: bool = False
    key_impl: Any = None

    @classmethod
    def of(cls, leaf: Any) -> _Array | None:
        if trees.is_key(leaf):
            return cls(np.dtype(np.uint32), False, key_impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            return cls(leaf.dtype, False, jax.typeof(leaf).weak_type)
        is_plain = type(leaf) is np.ndarray and leaf.dtype.name in ITEM_BYTES
        return cls(leaf.dtype, True) if is_plain and leaf.dtype.isnative else None

    def to_send(self, own: Any) -> Any:
        """A root that has read a checkpoint may hold another kind of leaf than the other ranks."""
        data = _key_data(own)
        is_alike = isinstance(data, np.ndarray if self.is_numpy else jax.Array)
        return data if is_alike else np.empty(np.shape(data), self.dtype)

    def rebuild(self, data: Any) -> Any:
        if self.key_impl:
            return jax.random.wrap_key_data(data, impl=self.key_impl)
        if self.is_weak:  # only a Python number can give an array a weak type
            return jax.numpy.broadcast_to(self.dtype.type(0).item(), data.shape).at[...].set(data)
        return data


def broadcast_parameters(
    params: Any, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the pytree that `params` is on `root_rank`, such as a model's or an optimizer's.

    Each leaf stays the kind of thing that it is there, so a Python number or a NumPy array does not
    become a JAX array. An array keeps the sharding that it has on this rank, and a function stays
    this rank's own. A `jax.Ref` or a Flax NNX variable is written in place. Gradients that an
    optimizer has added up for its next step become the mean of the members'.

    Every member of `process_set` passes the same structure. The errors are those of `broadcast`.

    Static fields are not leaves, and stay this rank's own. Under `jit` it only compares Python's
    numbers and strings, which are constants there, and pairs only with ranks that trace it too.
    """
    plain = trees.read(params)
    leaves, structure = jax.tree.flatten(plain)
    paths = " ".join(trees.named_leaves(plain))
    call = Call(BROADCAST, None, process_set, root_rank=root_rank, structure=paths)
    shared = structure.unflatten((_in_a_trace if is_tracing() else _eagerly)(call, leaves))
    return trees.merge(params, pooled(shared, find_rounds(plain), process_set))


def _eagerly(call: Call, leaves: list[Any]) -> list[Any]:
    is_root = job.current().place.rank == call.root_rank
    described = [None if _is_code(leaf) else _Array.of(leaf) or leaf for leaf in leaves]
    roots = ops.broadcast_object(described, call.root_rank, process_set=call.process_set)
    pairs = [(root, own) for root, own in zip(roots, leaves) if isinstance(root, _Array)]
    # The op runs even without arrays, since it is also what compares the ranks' structures.
    sent = [root.to_send(own) for root, own in pairs] or [np.empty(0)]
    arrived = iter(collectives.run(JAX, call, sent))

    def result(root: Any, own: Any) -> Any:
        if not isinstance(root, _Array):
            return own if is_root or root is None else root
        data = next(arrived)
        return data if root.is_numpy else to_devices([root.rebuild(data)], [own])[0]

    return list(map(result, roots, leaves))


def _in_a_trace(call: Call, leaves: list[Any]) -> list[Any]:
    """Python's numbers and strings are constants there, so the ranks can only compare them."""
    constants = [leaf for leaf in leaves if isinstance(leaf, _CONSTANTS)]
    call = call._replace(structure=f"{call.structure} with the constants {constants}")
    moving = {
        index: as_array(leaf)
        for index, leaf in enumerate(leaves)
        if not (isinstance(leaf, _CONSTANTS) or _is_code(leaf))
    }
    sent = list(map(_key_data, moving.values())) or [np.empty(0, np.int32)]
    results = list(leaves)
    for (index, own), data in zip(moving.items(), primitive.apply(call, sent)):
        results[index] = kind.rebuild(data) if (kind := _Array.of(own)) else data
    return results


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if trees.is_key(leaf) else leaf


def _is_code(leaf: Any) -> bool:
    """A function or a class. Its copy would compare unequal, and be cut off from its globals."""
    return callable(leaf) and hasattr(leaf, "__name__")


# The sums of gradients that an optimizer's state holds between the passes of one step.
#
# Each rank has its own, and the step uses only their total. So their mean can stand for each of
# them where all ranks are to get one state.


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


def find_rounds(tree: Any) -> dict[str, Round]:
    """The rounds in a tree, by their paths."""
    found = trees.named_leaves(tree, _accumulates).items()
    return {path: trees.read(Round.of(node)) for path, node in found if _accumulates(node)}


def progress_of(rounds: dict[str, Round]) -> dict[str, Any]:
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
