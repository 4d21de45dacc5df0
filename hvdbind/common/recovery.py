"""The loop of elastic training, which takes a function back to its state's last commit."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Callable, Protocol, TypeVar

from hvdbind.bootstrap import settings
from hvdbind.common import basics, durable, job, membership, restarts
from hvdbind.common.resuming import from_all
from hvdbind.contract.errors import (
    DIFFERENCE,
    NOT_FINITE,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    ReplicasDiffer,
)

if TYPE_CHECKING:
    from hvdbind.common.elastic import State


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

_log = logging.getLogger("hvdbind")


def settle() -> None:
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
    return settings.is_elastic() and getattr(state, "_is_sharded", bool)()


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

    Use it as a decorator. The wrapped function first gives every rank the state of rank 0, and
    returns what `func` does. It raises an error that comes back after several resets with no
    progress, and outside an elastic job the first one. `translating` is for the bindings' own use.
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
                    settle()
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
