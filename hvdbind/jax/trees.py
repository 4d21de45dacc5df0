"""What a pytree may hold besides plain arrays, and the names of its leaves."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from hvdbind.training.replicas import distinct_names


def named_leaves(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    """The leaves by their paths, such as `['encoder'].layers[0]`."""
    return {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def readable_names(paths: Iterable[Any]) -> list[str]:
    """For messages, such as `encoder/layers/0`."""
    return distinct_names([keystr(path, simple=True, separator="/") or "params" for path in paths])


def outline(tree: Any) -> str:
    """The nesting that the ranks must agree on. A flat list has none, as in other frameworks."""
    structure = jax.tree.structure(tree)
    is_flat = isinstance(tree, (list, tuple)) and structure.num_nodes == structure.num_leaves + 1
    return "" if is_flat and not hasattr(tree, "_fields") else " ".join(named_leaves(tree))


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_numeric(value: Any) -> bool:
    """A model's leaves may also be functions, strings and random keys."""
    if isinstance(value, (jax.Array, jax.Ref, np.ndarray, np.generic)):
        return any(jax.dtypes.issubdtype(value.dtype, kind) for kind in (np.number, np.bool_))
    return isinstance(value, (int, float, complex))


def is_cell(value: Any) -> bool:
    """Whether it is a box that the program changes in place: a `jax.Ref` or a Flax NNX variable.

    A copy of one would be cut off from the program's own references, and from those tied to it.
    """
    if isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ())):
        return not any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(value))
    return isinstance(value, jax.Ref)


def read(tree: Any) -> Any:
    """The tree with the contents of each cell in its place."""
    return jax.tree.map(lambda x: _contents(x) if is_cell(x) else x, tree, is_leaf=is_cell)


def _contents(cell: Any) -> Any:
    return cell[...] if isinstance(cell, jax.Ref) else cell.get_raw_value()


def merge(tree: Any, contents: Any) -> Any:
    """The reverse of `read`. It writes the cells of `tree`, which stay in the result."""

    def one(own: Any, new: Any) -> Any:
        if not is_cell(own):
            return new
        write(own, new)
        return own

    return jax.tree.map(one, tree, contents, is_leaf=is_cell)


def write(cell: Any, value: Any) -> None:
    if isinstance(cell, jax.Ref):
        cell[...] = value
    else:
        cell.set_raw_value(value)
