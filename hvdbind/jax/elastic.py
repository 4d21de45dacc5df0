"""Elastic training for JAX."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Callable, TypeVar

import jax

from hvdbind.common import basics, elastic
from hvdbind.common.elastic import ObjectState, State
from hvdbind.common.recovery import raise_if_recoverable
from hvdbind.common.snapshots import outline_of
from hvdbind.contract.errors import HostsUpdatedInterrupt
from hvdbind.jax import trees
from hvdbind.jax.adapter import put, sharding_of
from hvdbind.jax.mpi_ops import ops
from hvdbind.jax.parameters import Round, find_rounds, pooled, progress_of
from hvdbind.xla.ffi import ERROR_PREFIX

__all__ = ["JaxState", "ObjectState", "State", "run"]

T = TypeVar("T")


class JaxState(ObjectState):
    """Each keyword becomes an attribute, which may be a pytree or any other picklable value.

    An array keeps its sharding. A `jax.Ref` or a Flax NNX variable is restored in place, so the
    program's own references to a model stay good. A commit between the passes of one step keeps the
    mean of the ranks' sums of gradients, which costs one reduction. That mean is over all ranks,
    whatever the optimizer's process set.
    """

    # A state that version 0.1 has pickled has none of these.
    _cells: Mapping[str, Any] = {}
    _contents: Mapping[str, Any] = {}  # of the cells. It is saved as one more keyword.
    _cell_shardings: Mapping[str, Any] = {}
    _shardings: Mapping[str, Mapping[str, Any]] = {}

    def __init__(self, **kwargs: Any) -> None:
        self._survey(kwargs)
        super().__init__(ops.broadcast_object, basics.rank, _contents=self._contents, **kwargs)

    def save(self) -> None:
        self._survey(self._values())
        super().save()

    def restore(self) -> None:
        super().restore()
        self._put_back()

    def sync(self) -> None:
        own = self._rounds()
        self._survey(self._values())
        super().sync()
        self._put_back()
        if names := self._progress():
            self._pool(names, own)
            JaxState.save(self)

    def commit(self) -> None:
        """Saves, and then lets workers join or leave. Every rank must call it.

        The ranks go on with their own sums of gradients, unless the members are about to change.
        """
        names = self._under_way_everywhere()
        own = {name: (getattr(self, name), trees.read(getattr(self, name))) for name in names}
        self._pool(names, self._rounds())
        super().commit()
        for name, (value, contents) in own.items():
            trees.merge(value, contents)
            setattr(self, name, value)

    def check_host_updates(self) -> None:
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt:  # after which the sums of a worker that leaves would be lost
            self._pool(self._under_way_everywhere(), self._rounds())
            raise

    def _rounds(self) -> dict[str, dict[str, Round]]:
        values = ((n, value) for n, value in self._values().items() if not self._is_local(n))
        return {name: find_rounds(value) for name, value in values if _named_leaves(value)}

    def _progress(self) -> dict[str, Any]:
        """That of each attribute that has a round under way."""
        found = {name: progress_of(each) for name, each in self._rounds().items()}
        return {name: progress for name, progress in found.items() if progress}

    def _under_way_everywhere(self) -> list[str]:
        if not any(self._rounds().values()):
            return []
        first, *others = ops.allgather_object(self._progress())
        return [name for name in first if all(each.get(name) == first[name] for each in others)]

    def _pool(self, names: Iterable[str], own: dict[str, dict[str, Round]]) -> None:
        for name in names:
            value = getattr(self, name)
            merged = trees.merge(value, pooled(trees.read(value), own.get(name, {})))
            only_cells_changed = all(map(operator.is_, _leaves(value), _leaves(merged)))
            if not only_cells_changed:
                setattr(self, name, merged)

    def _live_objects(self) -> dict[str, Any]:
        return dict(self._cells)

    def _values_to_save(self, local: bool) -> dict[str, Any]:
        own = {path: each for path, each in self._contents.items() if self._is_local(path) == local}
        return {**super()._values_to_save(local), "_contents": own}

    def _set_attributes(self, values: dict[str, Any]) -> None:
        """`values` may have only the shared cells, or only the local ones."""
        contents = {**self._contents, **values.get("_contents", {})}
        super()._set_attributes({**values, "_contents": contents})

    def _outline(self, local: bool) -> dict[str, str]:
        names = [name for name in self._values() if self._is_local(name) == local]
        leaves = {
            name + path: leaf
            for name in names
            for path, leaf in _named_leaves(getattr(self, name)).items()
        }
        cells = {path: leaf for path, leaf in leaves.items() if path in self._cells}
        arrays = outline_of({**leaves, **trees.read(cells)})
        shapes = {path: shape for path, shape in arrays.items() if "[" in shape}
        return {**State._outline(self, local), **dict.fromkeys(names, "a value"), **shapes}

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names if name != "_contents"}

    def _survey(self, values: dict[str, Any]) -> None:
        """Notes what a pickle would lose: which cell each value is in, and on which devices."""
        leaves = {
            name + path: leaf
            for name, value in values.items()
            for path, leaf in _named_leaves(value).items()
        }
        self._cells = {path: leaf for path, leaf in leaves.items() if trees.is_cell(leaf)}
        self._contents = trees.read(self._cells)
        self._shardings = {name: _shardings_in(value) for name, value in values.items()}
        self._cell_shardings = _shardings_in(self._contents)

    def _put_back(self) -> None:
        for path, contents in _placed(self._contents, self._cell_shardings).items():
            trees.write(self._cells[path], contents)
        for name, value in self._values().items():
            setattr(self, name, _placed(value, self._shardings.get(name, {})))


def _named_leaves(value: Any) -> dict[str, Any]:
    try:
        return trees.named_leaves(value, trees.is_cell)
    except ValueError:  # JAX takes no dict whose keys it cannot sort
        return {}


def _leaves(value: Any) -> Iterable[Any]:
    return _named_leaves(value).values()


def _shardings_in(value: Any) -> dict[str, Any]:
    shardings = {path: sharding_of(leaf) for path, leaf in _named_leaves(value).items()}
    return {path: sharding for path, sharding in shardings.items() if sharding}


def _placed(value: Any, shardings: Mapping[str, Any]) -> Any:
    def place(path: Any, leaf: Any) -> Any:
        sharding = shardings.get(jax.tree_util.keystr(path))
        return put(leaf, sharding) if sharding and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map_with_path(place, value, is_leaf=trees.is_cell) if shardings else value


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change.

    It returns the wrapped function, and is otherwise like `hvdbind.common.elastic.run`.
    """
    return elastic.run_fn(func, _reset, _translating)


def _reset() -> None:
    basics.restart()
    jax.clear_caches()  # a traced function holds this rank's place in the job


@contextmanager
def _translating() -> Iterator[None]:
    """A jitted function raises only JAX's own type, so its text must say what happened."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        text = str(error)
        if ERROR_PREFIX in text and not text.startswith("INVALID_ARGUMENT"):
            raise_if_recoverable(error, text)
        raise
