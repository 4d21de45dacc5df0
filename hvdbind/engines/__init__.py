"""The table of engines, and the rule that chooses between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.group import NoTransport, reporting_delay
from hvdbind.bootstrap.launch import Launch
from hvdbind.bootstrap.mpi import warn_of_lone_world
from hvdbind.contract.engine import Engine
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.engines.horovod import library

# A cluster that starts jobs this way and has a working Horovod should behave as it always did.
_HOROVOD_LAUNCHERS = ("horovodrun", "mpirun", "srun")


def horovod_obstacle(framework: str) -> str | None:
    """Why Horovod cannot serve a framework and what would fix that, or None."""
    try:
        library.load(framework)
    except ImportError as error:
        return str(error)
    return None


def start(frameworks: Collection[str], comm: Any, sets: Sequence[Any], dynamic: bool) -> Engine:
    """`comm` and each of `sets` is a tuple of ranks or an mpi4py communicator."""
    launch = settings.checked_launch()
    engine = _start(frameworks, launch, comm, sets, dynamic)
    if engine.place.rank == 0 and engine.place.size > 1:
        warn_of_lone_world(launch)
    return engine


def _start(
    frameworks: Collection[str], launch: Launch, comm: Any, sets: Sequence[Any], dynamic: bool
) -> Engine:
    name = settings.engine()
    wanted, problem = _consider_horovod(frameworks)
    if wanted and not problem:
        from hvdbind.engines.horovod.engine import HorovodEngine

        # An elastic worker waits there for its place, which horovodrun reports and limits.
        with nullcontext() if settings.is_elastic() else reporting_delay("in Horovod"):
            engine = HorovodEngine(next(iter(frameworks)), launch, comm, sets, dynamic)
        if not (comm or settings.is_elastic() or launch.fits(engine.place.size)):
            raise HorovodInternalError(
                f"{launch.launcher} started several ranks, but Horovod found {engine.place.size}. "
                "Use the launcher of the MPI that Horovod was built with."
            )
        return engine
    if name == "horovod":
        raise HorovodInternalError(f"{settings.ENGINE} asks for Horovod. {problem}")

    from hvdbind.engines.native.engine import NativeEngine

    try:
        return NativeEngine(name, launch, comm, sets, frameworks)
    except NoTransport as error:
        raise HorovodInternalError(f"{error} {problem}" if problem else str(error)) from None


def expected_name(frameworks: Collection[str]) -> str:
    """That of the engine that `start` would choose."""
    wanted, problem = _consider_horovod(frameworks)
    if wanted and not problem:
        return "horovod"

    from hvdbind.engines.native import connection

    return connection.choose(settings.engine(), settings.launch())


def feature(frameworks: Collection[str], query: str) -> Any:
    """Answers one of Horovod's queries for the engine that `start` would choose."""
    wanted, problem = _consider_horovod(frameworks)
    if wanted and not problem:
        return getattr(library.load(next(iter(frameworks))), query)()

    from hvdbind.engines.native import connection, engine

    return engine.feature(connection.choose(settings.engine(), settings.launch()), query)


def _consider_horovod(frameworks: Collection[str]) -> tuple[bool, str | None]:
    """Whether Horovod is wanted, and if so what stands in its way."""
    name = settings.engine()
    if name != "horovod" and (
        name != "auto" or settings.launch().launcher not in _HOROVOD_LAUNCHERS
    ):
        return False, None
    if len(frameworks) != 1:
        return True, (
            "Horovod keeps a separate job for each framework, so it needs exactly one binding "
            f"imported before init(), not {sorted(frameworks)}. To mix frameworks, use hvdrun."
        )
    return True, horovod_obstacle(next(iter(frameworks)))
