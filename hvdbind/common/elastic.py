"""Elastic state, which a job can roll back, give to new workers and write to disk."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Callable

from hvdbind.common import durable, membership
from hvdbind.common.own_saves import Saver, adopt_own_saves, own_saves, watching
from hvdbind.common.recovery import run as run
from hvdbind.common.recovery import run_fn as run_fn
from hvdbind.common.recovery import settle
from hvdbind.common.resuming import Gathering
from hvdbind.common.snapshots import LiveObjects, contents, outline_of, refill, root_of, trace
from hvdbind.common.state_folder import Files
from hvdbind.contract.errors import (
    HostsUpdatedInterrupt,
)

_HELD = "what the holders hold"  # a key among the saved keywords


class State(Saver):
    """The base of what a job needs in order to go on after its members change.

    A subclass defines `save`, `restore` and `sync`. `bcast_object` returns rank 0's value of an
    object, and `get_rank` this process's rank.

    To be written to disk, a subclass's `save` must assign new copies to attributes of `self`, or to
    the items of a list or a dict there. Those are put back before `restore` is called. A `save`
    that assigns nothing, or overwrites an array in place, raises TypeError, and copies that are
    kept anywhere else are not found. The same holds for torch's `StateHandler`.
    """

    _local_names: frozenset[str] = frozenset()
    _synced_place: tuple[int, int] | None = None  # the rank and the size at its last sync

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._hosts_updated = False
        self._commits = 0

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A copy has not been synced in the job that opens it."""
        vars(self).update(attributes, _synced_place=None)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call once the job has formed anew, before the state is synced."""
        self._reset_callbacks += callbacks

    def mark_local(self, *names: str) -> None:
        """Says that these attributes differ by rank, as a rank's own experts do.

        `sync` then leaves them alone, and each rank rolls back, writes and resumes its own. So the
        job can go on only at the same size. Every rank must call it, before the training function.

        It takes the state's keywords, and also "model" or "optimizer" in torch, "model" in Keras
        and "variables" in TensorFlow. Local weights may lie within a shared model, but their torch
        optimizer must be local too. Raises ValueError for a name that the state does not have.
        """
        if unknown := [name for name in names if name not in self._markable()]:
            raise ValueError(
                f"The state has no {unknown[0]!r} to mark as local, only "
                f"{', '.join(self._markable())}. Give the object to the state under that keyword."
            )
        self._local_names |= set(names)
        self._divide()

    def _markable(self) -> list[str]:
        return [name for name in vars(self) if not name.startswith("_")]

    def _divide(self) -> None:
        """Separates what has been marked from the rest."""
        self.save()

    def _is_local(self, path: str) -> bool:
        return root_of(path) in self._local_names

    def on_reset(self) -> None:
        """Calls `reset` and then the reset callbacks. `run` does so after each reset."""
        self._hosts_updated = False
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: object, update_res: object) -> None:
        """Makes the next `check_host_updates` raise.

        The arguments have no effect, since every change of hosts is handled alike.
        """
        self._hosts_updated = True

    def commit(self) -> None:
        """Saves, and then lets workers join or leave. Every rank must call it."""
        settle()
        if keeper := durable.running_keeper(self):
            keeper.commit(self, self._save_watched)
        else:
            self.save()
        self._commits += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt if workers are to come or go. Every rank must call it."""
        if self._agree(self._hosts_updated or membership.is_outdated()):
            raise HostsUpdatedInterrupt(skip_sync=False)

    def _agree(self, interrupt: bool) -> bool:
        """The ranks hear from the launcher at different times, and must stop at the same step."""
        return bool(self._bcast_object(interrupt))

    def save(self) -> None:
        """Keeps a copy of the state for `restore`."""
        raise NotImplementedError

    def restore(self) -> None:
        """Returns to what was last saved."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Runs once the job has formed anew, before the reset callbacks."""

    # What durable.py needs. A subclass of ours adds to `_saved_parts` and `_take_parts`.

    def _links(self) -> LiveObjects:
        return LiveObjects({})

    def _savers(self) -> dict[str, Any]:
        """The objects whose `save` the program may have written, by their paths."""
        return {"": self}

    def _save_watched(self) -> None:
        with ExitStack() as stack:
            for saver in self._savers().values():
                stack.enter_context(watching(saver))
            self.save()

    def _has_local_part(self) -> bool:
        return bool(self._local_names)

    def _is_sharded(self) -> bool:
        return False

    def _gather_shards(self) -> Gathering:
        raise NotImplementedError

    def _outline(self, local: bool) -> dict[str, str]:
        return {} if local else {f"{name} as local": "marked" for name in sorted(self._local_names)}

    def _saved_parts(self, local: bool) -> dict[str, Any]:
        return {}

    def _take_parts(self, parts: dict[str, Any], local: bool) -> None: ...

    def _encode(self, parts: dict[str, Any]) -> Files:
        return {"state.pickle": lambda file: pickle.dump(parts, file, 5)}

    def _decode(self, files: Mapping[str, bytes]) -> Any:
        return pickle.loads(files["state.pickle"])

    def _export(self, local: bool) -> Files:
        """Nothing says which of the copies of a subclass are local, so all are if any may be."""
        files = self._encode(self._saved_parts(local))
        own = {
            path: saves
            for path, saver in self._savers().items()
            if (self._is_local(path) if path else bool(self._local_names)) == local
            if (saves := own_saves(saver))
        }
        if not own:
            return files
        links = self._links()
        return {**files, "own.pickle": lambda file: file.write(LiveObjects.save(links, own))}

    def _import(self, files: Mapping[str, bytes], local: bool) -> None:
        self._take_parts(self._decode(files), local)
        own = LiveObjects.load(self._links(), files["own.pickle"]) if "own.pickle" in files else {}
        for path, saves in own.items():
            adopt_own_saves(self._savers()[path], saves)


class ObjectState(State):
    """A State whose keywords become attributes.

    They are saved by value, so a change within one is undone too. What a subclass restores in
    place, such as a model, is never copied: references to it stay as they are. A list, a dict or a
    plain object that holds such a reference when the state is made is also restored in place.
    """

    _holders: Mapping[str, Any] = {}  # by their paths. A state pickled by version 0.1 has none.
    _saved_local: Any = None

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = list(kwargs)
        self._set_attributes(kwargs)
        live = LiveObjects(self._live_objects())
        self._holders = {
            path: value
            for path, value in trace(kwargs, live.__contains__).items()
            if value not in live and not isinstance(value, tuple)
        }
        ObjectState.save(self)

    def save(self) -> None:
        self._saved = self._links().save(self._values_to_save(local=False))
        self._save_local()

    def _save_local(self) -> None:
        if self._local_names:
            self._saved_local = self._links().save(self._values_to_save(local=True))

    def restore(self) -> None:
        self._put(self._saved)
        if self._saved_local is not None:
            self._put(self._saved_local)

    def _put(self, saved: Any) -> None:
        values = self._links().load(saved)
        for holder, held in values.pop(_HELD, ()):
            refill(holder, held)
        self._set_attributes(values)

    def sync(self) -> None:
        self._saved = self._links().broadcast(self._values_to_save(local=False), self._bcast_object)
        self._save_local()
        if self._rank():
            self._put(self._saved)

    def _markable(self) -> list[str]:
        return [name for name in self._names if not name.startswith("_")]

    def _outline(self, local: bool) -> dict[str, str]:
        names = (name for name in self._names if self._is_local(name) == local)
        return {**super()._outline(local), **outline_of({n: getattr(self, n) for n in names})}

    def _saved_parts(self, local: bool) -> dict[str, Any]:
        return {"values": self._saved_local if local else self._saved}

    def _take_parts(self, parts: dict[str, Any], local: bool) -> None:
        setattr(self, "_saved_local" if local else "_saved", parts["values"])

    def _live_objects(self) -> dict[str, Any]:
        """What a subclass restores in place, under names that are the same on every rank."""
        return {}

    def _links(self) -> LiveObjects:
        return LiveObjects({**self._live_objects(), **self._holders})

    def _values_to_save(self, local: bool) -> dict[str, Any]:
        values = {
            name: getattr(self, name) for name in self._names if self._is_local(name) == local
        }
        holders = (each for path, each in self._holders.items() if self._is_local(path) == local)
        return {**values, _HELD: [(holder, contents(holder)) for holder in holders]}

    def _set_attributes(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)
