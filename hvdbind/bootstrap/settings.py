"""The one module that reads the environment, when asked and never at import."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from hvdbind.bootstrap.launch import (
    ALONE,
    JOB,
    SECRET,
    Launch,
    ancestor_environments,
    check_alone,
    is_under_srun_prompt,
    recognise,
)
from hvdbind.contract.engine import Place

AS_TORCH = "HVDBIND_AS_TORCH"
CHECK_FINITE = "HVDBIND_CHECK_FINITE"
CHECK_REPLICAS = "HVDBIND_CHECK_REPLICAS"
ELASTIC = "HOROVOD_ELASTIC"
ENGINE = "HVDBIND_ENGINE"
ENGINES = ("auto", "shm", "mpi", "gloo", "horovod")
HIERARCHICAL = "HOROVOD_HIERARCHICAL_ALLREDUCE"
INTERFACE = "HOROVOD_GLOO_IFACE"
LINK_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
NCCL_SETUP = "HVDBIND_NCCL_SETUP_SECONDS"
PARENT = "HVDBIND_PARENT"  # set by a rank, for its children
REPORT = "HVDBIND_REPORT"
STATE_DIR = "HVDBIND_STATE_DIR"
STATE_SECONDS = "HVDBIND_STATE_SECONDS"
HOROVOD_VERSION = "0.28.1"  # the API that we match, which clients test for features
LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
ALIAS_FOLDER = str(Path(__file__).parent.parent / "compat" / "shim")  # holds a `horovod` module


class StallLimits(NamedTuple):
    """Seconds of waiting before a report, and before giving up. Infinite for never."""

    report: float
    shutdown: float


class Parent(NamedTuple):
    """A rank, as the processes that it starts know it."""

    engine: str
    place: Place


def environment() -> dict[str, str]:
    return dict(os.environ)


def with_alias(environment: Mapping[str, str], wanted: bool = True) -> dict[str, str]:
    """An environment in which Python starts with the `horovod` alias on, or off."""
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if folder not in ("", ALIAS_FOLDER)]
    return {**environment, "PYTHONPATH": os.pathsep.join([ALIAS_FOLDER] * wanted + others)}


def pass_alias_on() -> None:
    os.environ["PYTHONPATH"] = with_alias(os.environ)["PYTHONPATH"]


_given_launch: Launch | None = None


def give_launch(given: Launch | None) -> None:
    """For a process whose program says where it stands. No child that it spawns inherits that."""
    global _given_launch
    _given_launch = given


def torch_place() -> tuple[int, int]:
    """The rank and the size that torch would read from its variables, with -1 for one not set."""
    rank, size = (os.environ.get(name, "").strip() or -1 for name in ("RANK", "WORLD_SIZE"))
    return int(rank), int(size)


def launch() -> Launch:
    return _given_launch or recognise(os.environ, ancestor_environments, is_under_srun_prompt)


def checked_launch() -> Launch:
    """For forming a job. Later a library may set some of the variables for ends of its own."""
    if (found := launch()) == ALONE:
        check_alone(os.environ)
    return found


def set_parent(rank: Parent | None) -> None:
    if rank:
        os.environ[PARENT] = json.dumps([os.getpid(), _launch_identity(), *rank])
    elif not parent():  # a child leaves its parent's word for its own children
        os.environ.pop(PARENT, None)


def parent() -> Parent | None:
    """The rank that this process descends from, unless another launcher stands between them."""
    if not (text := os.environ.get(PARENT)):
        return None
    try:
        pid, identity, engine, fields = json.loads(text)
        place = Place(*fields)
    except (ValueError, TypeError):
        raise ValueError(
            f"{PARENT} is for hvdbind to set, and {text!r} is wrong. Unset it."
        ) from None
    is_child = pid != os.getpid() and identity == _launch_identity()  # `exec` keeps the pid
    return Parent(engine, place) if is_child else None


def _launch_identity() -> list[object]:
    """Leaves out the launcher's name, which changes if a program sets RANK for torch's sake."""
    place = launch()
    size = place.size if place.worker is None else None
    return [place.process, size, os.environ.get(JOB), os.environ.get("TORCHELASTIC_RUN_ID")]


def engine() -> str:
    return _choice(ENGINE, ENGINES)


def is_as_torch(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether a program that asks torch for Gloo, for NCCL or for no backend gets ours."""
    return bool(_amount(AS_TORCH, 0, environment))


def check_replicas() -> str:
    return _choice(CHECK_REPLICAS, ("warn", "error", "off"))


def check_finite() -> str:
    return _choice(CHECK_FINITE, ("warn", "error", "skip", "off"))


def asks_for_finite_check() -> bool:
    """Whether the user has, as opposed to leaving it at its default."""
    return bool(os.environ.get(CHECK_FINITE, "").strip()) and check_finite() != "off"


def state_dir() -> str | None:
    folder = os.environ.get(STATE_DIR, "").strip()
    return os.path.abspath(os.path.expanduser(folder)) if folder else None


def state_seconds() -> float:
    return _amount(STATE_SECONDS, 300)


def wants_legacy_keras() -> bool:
    """By the variable that makes `tf.keras` mean Keras 2."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def horovod_xla_ops() -> bool:
    return bool(_amount("HOROVOD_ENABLE_XLA_OPS", 0))


def adopt(variables: Mapping[str, str]) -> None:
    """For a rank that learns its place after it has started."""
    os.environ.update(variables)


def secret() -> str:
    return os.environ.get(SECRET, "")


def interfaces(environment: Mapping[str, str] = os.environ) -> list[str]:
    """The names of the network interfaces to use, if the user has chosen."""
    listed = environment.get(INTERFACE) or environment.get("GLOO_SOCKET_IFNAME", "")
    return listed.replace(",", " ").split()


def link_seconds(environment: Mapping[str, str] = os.environ) -> float:
    """How long a link between hosts may stay dead."""
    return _amount(LINK_TIMEOUT, 0, environment) or 30


def fusion_bytes() -> int:
    return int(_amount("HOROVOD_FUSION_THRESHOLD", 64 << 20))


def hierarchical(default: bool) -> bool:
    return bool(_amount(HIERARCHICAL, default))


def overlap(default: bool) -> bool:
    return bool(_amount("HVDBIND_OVERLAP", default))


def nccl_allowed() -> bool:
    return bool(_amount("HVDBIND_NCCL", 1))


def nccl_host() -> str:
    return os.environ.get("NCCL_HOSTID", "")


def nccl_setup_seconds() -> float:
    return _amount(NCCL_SETUP, 0) or 300


def suggest_nccl_interfaces(names: Sequence[str]) -> None:
    """Without the equals sign NCCL takes each name as a prefix."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + ",".join(names))


@contextmanager
def overriding(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def for_nccl_group() -> AbstractContextManager[None]:
    """The variables that torch reads as it makes a group. The program's own groups do not get them.

    torch would poll the store, and complain once the rank that serves it has left. At an error it
    would wait a minute for a dump, though it writes none, and then end the process. An elastic job
    must survive the error, and at once.
    """
    ours = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    if is_elastic():
        ours.update(
            TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
            NCCL_ASYNC_ERROR_HANDLING="0",
            TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="0",
        )
    return overriding(ours)


def timeline() -> str | None:
    """DYNAMIC is Horovod's word for one that the program starts."""
    path = os.environ.get("HOROVOD_TIMELINE")
    return None if path == "DYNAMIC" else path


def wants_report() -> bool:
    return bool(_amount(REPORT, 0))


def log_level() -> str | None:
    """As the `logging` module names it."""
    level = os.environ.get("HOROVOD_LOG_LEVEL", "").strip().upper()
    if level and level not in LOG_LEVELS:
        raise ValueError(f"HOROVOD_LOG_LEVEL must be one of {', '.join(LOG_LEVELS)}, not {level}.")
    return "DEBUG" if level == "TRACE" else level or None


def is_elastic() -> bool:
    """Whether the ranks and their number may change, under hvdrun or horovodrun."""
    return bool(_amount(ELASTIC, 0))


def stall_limits(environment: Mapping[str, str] = os.environ) -> StallLimits:
    if _amount("HOROVOD_STALL_CHECK_DISABLE", 0, environment):
        return StallLimits(math.inf, math.inf)
    return StallLimits(
        report=_amount("HOROVOD_STALL_CHECK_TIME_SECONDS", 60, environment),
        shutdown=_amount("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0, environment) or math.inf,
    )


def _choice(name: str, choices: tuple[str, ...]) -> str:
    """The first of the choices is the default."""
    chosen = os.environ.get(name, "").strip().lower() or choices[0]
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {chosen!r}.")
    return chosen


def _amount(name: str, default: float, environment: Mapping[str, str] = os.environ) -> float:
    text = environment.get(name, "").strip()
    try:
        amount = float(text or default)
    except ValueError:
        amount = math.nan
    if not amount >= 0:
        raise ValueError(f"{name} must be a number that is not negative, not {text!r}.")
    return amount
