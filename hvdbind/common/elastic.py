"""Horovod's elastic training: state that can be rolled back, and the loop that recovers it."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable, Protocol, TypeVar

from hvdbind.bootstrap import settings
from hvdbind.common import basics, job, membership
from hvdbind.common.snapshots import LiveObjects, contents, refill, trace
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


T = TypeVar("T")
Translator = Callable[[], AbstractContextManager[object]]

MOST_FRUITLESS_RESETS = 3
_HELD = "what the holders hold"  # a key among the saved keywords

_log = logging.getLogger("hvdbind")


class State:
    """What a job needs to go on after its members change. Subclasses save, restore and sync it.

    `bcast_object` returns rank 0's value of an object, and `get_rank` this process's rank.
    """

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._hosts_updated = False
        self._commits = 0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Each is called once the job has formed anew, before the state is synced."""
        self._reset_callbacks += callbacks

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


class ObjectState(State):
    """A State whose keywords become attributes.

    They are saved by value, so a change within one is undone too. What a subclass restores in
    place, such as a model, is never copied: references to it stay as they are. A list, a dict or a
    plain object that holds such a reference when the state is made is also restored in place.
    """

    _holders: Mapping[str, Any] = {}  # by their paths. A state pickled by version 0.1 has none.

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
        self._saved = self._links().save(self._values_to_save())

    def restore(self) -> None:
        values = self._links().load(self._saved)
        for holder, held in values.pop(_HELD, ()):
            refill(holder, held)
        self._set_attributes(values)

    def sync(self) -> None:
        self._saved = self._links().broadcast(self._values_to_save(), self._bcast_object)
        if self._rank():
            ObjectState.restore(self)

    def _live_objects(self) -> dict[str, Any]:
        """What a subclass restores in place, under names that are the same on every rank."""
        return {}

    def _links(self) -> LiveObjects:
        return LiveObjects({**self._live_objects(), **self._holders})

    def _values_to_save(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._names}
        return {**values, _HELD: [(holder, contents(holder)) for holder in self._holders.values()]}

    def _set_attributes(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def _settle() -> None:
    """A GPU lags behind the program, and its work may yet fail."""
    if job.running:
        job.running.settle()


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
        failures: list[object] = []
        skip_sync = was_reset = False
        while True:
            try:
                with translating():
                    if was_reset:
                        state.on_reset()
                    # In an elastic job any reset may bring a worker that has no state.
                    if not skip_sync or settings.is_elastic():
                        state.sync()
                        membership.declare_state()
                    result = func(state, *args, **kwargs)
                    _settle()
                    return result
            except ReplicasDiffer:
                raise
            except HorovodInternalError as error:
                failures.append((state._commits, basics.size(), basics.rank(), membership.lineup))
                if (
                    not settings.is_elastic()
                    or failures.count(failures[-1]) > MOST_FRUITLESS_RESETS
                ):
                    raise  # nothing is lost: the program would fail like this for ever
                _log.warning("hvdbind: returning to the last commit, after: %s", error)
                state.restore()
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            abandon_rounds()
            reset()
            was_reset = True

    return recovering
