"""Horovod's elastic training: state that can be rolled back, and the loop that recovers it."""

from __future__ import annotations

import functools
import logging
import pickle
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Callable, Protocol, TypeVar

from hvdbind.bootstrap import settings
from hvdbind.common import basics, durable, job, membership, restarts
from hvdbind.common.own_saves import Saver, adopt_own_saves, own_saves, watching
from hvdbind.common.resuming import Gathering, from_all
from hvdbind.common.snapshots import LiveObjects, contents, outline_of, refill, root_of, trace
from hvdbind.common.state_folder import Files
from hvdbind.contract.errors import (
    DIFFERENCE,
    NOT_FINITE,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    ReplicasDiffer,
)


class Accumulating(Protocol):
    def abandon_round(self) -> None: ...


# Whatever keeps gradients between calls. A worker that is new would not have them.
accumulators: weakref.WeakSet[Accumulating] = weakref.WeakSet()


def abandon_rounds() -> None:
    for accumulator in accumulators:
        accumulator.abandon_round()


class Follower(Protocol):
    """A library whose own objects must follow the job through a reset, as torch's groups do."""

    def before_sync(self) -> None: ...

    def before_reset(self) -> None: ...

    def cause_of(self, error: RuntimeError) -> str | None:
        """The text of a collective's failure, if the library has passed one on as its own."""


followers: list[Follower] = []

T = TypeVar("T")
Translator = Callable[[], AbstractContextManager[object]]

MOST_FRUITLESS_RESETS = 3
_HELD = "what the holders hold"  # a key among the saved keywords

_log = logging.getLogger("hvdbind")


class State(Saver):
    """What a job needs to go on after its members change. Subclasses save, restore and sync it.

    `bcast_object` returns rank 0's value of an object, and `get_rank` this process's rank.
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
        """Each is called once the job has formed anew, before the state is synced."""
        self._reset_callbacks += callbacks

    def mark_local(self, *names: str) -> None:
        """Says that these attributes differ by rank, as a rank's own experts do.

        `sync` then leaves them alone, and each rank rolls back, writes and resumes its own. So the
        job can go on only at the same size. Every rank must call it, before the training function.
        Raises ValueError for a name that the state does not have.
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
        self._hosts_updated = False
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: object, update_res: object) -> None:
        """Makes the next check interrupt. When and how they changed makes no difference."""
        self._hosts_updated = True

    def commit(self) -> None:
        """Saves, and then lets workers join or leave. Every rank must call it."""
        _settle()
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


def _settle() -> None:
    """A GPU lags behind the program, and its work may yet fail."""
    if job.running:
        job.running.settle()


def _resume(state: State, keeper: durable.Keeper | None) -> int | None:
    """Collective. Takes the state from disk if memory lacks it, and returns the job's old size."""
    places = from_all(state._synced_place) if getattr(state, "_local_names", ()) else []
    size, sizes = basics.size(), {place[1] for place in places if place}
    is_displaced = bool(sizes) and places != [(rank, size) for rank in range(size)]
    loaded = keeper.prepare(state, is_displaced) if keeper and sizes <= {size} else None
    if is_displaced and loaded is None:
        names = ", ".join(sorted(state._local_names))
        raise RuntimeError(
            f"The state has {names} local to each of {max(sizes)} ranks, "
            f"and the {size} that the job has now do not hold all of those. Keep the size fixed, "
            "and give hvdrun --state-dir, so that a new worker finds its part there."
        )
    return loaded


def _needs_restarts(state: State) -> bool:
    return settings.is_elastic() and isinstance(state, State) and state._is_sharded()


@contextmanager
def _training() -> Iterator[None]:
    outer, job.is_training = job.is_training, True
    try:
        yield
    finally:
        job.is_training = outer


@contextmanager
def _with_followers() -> Iterator[None]:
    try:
        for follower in followers:
            follower.before_sync()
        yield
    except HorovodInternalError:
        raise
    except RuntimeError as error:
        for cause in filter(None, (follower.cause_of(error) for follower in followers)):
            raise_if_recoverable(error, cause)
        raise


def raise_if_recoverable(error: Exception, text: str) -> None:
    """For a collective's failure that a graph has passed on as its framework's own error."""
    if DIFFERENCE not in text and NOT_FINITE not in text:  # which a reset would only hide
        raise HorovodInternalError(text) from error


def run(func: Callable[..., T], translating: Translator = nullcontext) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change.

    Returns the wrapped function. That raises an error which comes back after several resets with no
    progress, and outside an elastic job the first one.
    """
    return run_fn(func, basics.restart, translating)


def run_fn(
    func: Callable[..., T], reset: Callable[[], object], translating: Translator = nullcontext
) -> Callable[..., T]:
    """`translating` turns a framework's own errors into ours, wherever a collective can fail."""

    @functools.wraps(func)
    def recovering(state: State, *args: Any, **kwargs: Any) -> T:
        job.current().engine.watch_hosts(state)
        if _needs_restarts(state):
            restarts.check_possible()
        with _training(), durable.keeping(state, func) as keeper:
            return attempt(state, keeper, functools.partial(func, state, *args, **kwargs))

    def attempt(state: State, keeper: durable.Keeper | None, train: Callable[[], T]) -> T:
        failures = restarts.earlier_failures()
        skip_sync = was_reset = False
        while True:
            try:
                with translating(), _with_followers():
                    # A program fits itself to a new size in its reset callbacks.
                    if _resume(state, keeper) not in (None, basics.size()) or was_reset:
                        state.on_reset()
                    # In an elastic job any reset may bring a worker that has no state.
                    if not skip_sync or settings.is_elastic():
                        state.sync()
                        membership.declare_state()
                    state._synced_place = basics.rank(), basics.size()
                    result = train()
                    _settle()
                    return result
            except ReplicasDiffer:
                raise
            except HorovodInternalError as error:
                circumstances = state._commits, basics.size(), basics.rank(), membership.lineup
                failures.append(repr(circumstances))
                if (
                    not settings.is_elastic()
                    or failures.count(failures[-1]) > MOST_FRUITLESS_RESETS
                ):
                    raise  # nothing is lost: the program would fail like this for ever
                _log.warning("hvdbind: returning to the last commit, after: %s", error)
                if not _needs_restarts(state):
                    state.restore()
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
                if keeper and _needs_restarts(state):
                    with suppress(HorovodInternalError):  # then an earlier commit is used
                        keeper.write_together()
            if keeper and _needs_restarts(state):
                basics.shutdown()
                keeper.finish_writing()
                restarts.restart_program(failures[-MOST_FRUITLESS_RESETS:])
            abandon_rounds()
            for follower in followers:
                follower.before_reset()
            reset()
            was_reset = True

    return recovering
