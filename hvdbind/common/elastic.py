"""Horovod's elastic training: state that can be rolled back, and the loop that recovers it."""

from __future__ import annotations

import functools
import logging
import pickle
from collections.abc import Iterable
from typing import Any, Callable, TypeVar

import cloudpickle

from hvdbind.common import basics, job, membership, training
from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError, HostsUpdatedInterrupt

T = TypeVar("T")

MOST_FRUITLESS_RESETS = 3

_log = logging.getLogger("hvdbind")


class State:
    """What a job needs to go on after its members change. Subclasses save, restore and sync it."""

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
        self.save()
        self._commits += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        if self._agree(self._hosts_updated or membership.is_outdated()):
            raise HostsUpdatedInterrupt(skip_sync=False)

    def _agree(self, interrupt: bool) -> bool:
        """The ranks hear from the launcher at different times, and must stop at the same step."""
        return bool(self._bcast_object(interrupt))

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        pass


class ObjectState(State):
    """Its keywords become attributes. They are saved by value, so changes within one are undone."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = list(kwargs)
        self._set_attributes(kwargs)
        ObjectState.save(self)

    def save(self) -> None:
        self._saved = cloudpickle.dumps({name: getattr(self, name) for name in self._names})

    def restore(self) -> None:
        self._set_attributes(pickle.loads(self._saved))

    def sync(self) -> None:
        ObjectState.save(self)
        self._saved = self._bcast_object(self._saved)
        if self._rank():
            ObjectState.restore(self)

    def _set_attributes(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change."""
    return run_fn(func, restart)


def restart() -> None:
    basics.shutdown()
    basics.init()


def run_fn(func: Callable[..., T], reset: Callable[[], object]) -> Callable[..., T]:
    @functools.wraps(func)
    def recovering(state: State, *args: Any, **kwargs: Any) -> T:
        job.current().engine.watch_hosts(state)
        failures: list[object] = []
        skip_sync = False
        while True:
            try:
                # In an elastic job any reset may bring a worker that has no state.
                if not skip_sync or settings.is_elastic():
                    state.sync()
                    membership.declare_state()
                return func(state, *args, **kwargs)
            except HorovodInternalError as error:
                failures.append((state._commits, basics.size(), basics.rank()))
                if (
                    not settings.is_elastic()
                    or failures.count(failures[-1]) > MOST_FRUITLESS_RESETS
                ):
                    raise  # no worker is lost: the program would fail like this for ever
                _log.warning("hvdbind: returning to the last commit, after: %s", error)
                state.restore()
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            training.abandon_rounds()
            reset()
            state.on_reset()

    return recovering
