"""The one module that reads the environment, when asked and never at import."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hvdbind.contract.launch import SECRET, Launch, recognise

ENGINE = "HVDBIND_ENGINE"
ENGINES = ("auto", "shm", "mpi", "gloo", "horovod")
INTERFACE = "HOROVOD_GLOO_IFACE"
LINK_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
REPORT = "HVDBIND_REPORT"
LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
ALIAS_FOLDER = str(Path(__file__).parent.parent / "compat" / "shim")  # holds a `horovod` module


class StallLimits(NamedTuple):
    """Seconds of waiting before a report, and before giving up. Infinite for never."""

    report: float
    shutdown: float


def environment() -> dict[str, str]:
    return dict(os.environ)


def with_alias(environment: Mapping[str, str], wanted: bool = True) -> dict[str, str]:
    """An environment in which Python starts with the `horovod` alias on, or off."""
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if folder not in ("", ALIAS_FOLDER)]
    return {**environment, "PYTHONPATH": os.pathsep.join([ALIAS_FOLDER] * wanted + others)}


def pass_alias_on() -> None:
    os.environ["PYTHONPATH"] = with_alias(os.environ)["PYTHONPATH"]


def launch() -> Launch:
    return recognise(os.environ)


def engine() -> str:
    name = os.environ.get(ENGINE, "").strip().lower() or "auto"
    if name not in ENGINES:
        raise ValueError(f"{ENGINE} must be one of {', '.join(ENGINES)}, not {name!r}.")
    return name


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
    return bool(_amount("HOROVOD_HIERARCHICAL_ALLREDUCE", default))


def overlap(default: bool) -> bool:
    return bool(_amount("HVDBIND_OVERLAP", default))


def nccl_allowed() -> bool:
    return bool(_amount("HVDBIND_NCCL", 1))


def nccl_host() -> str:
    return os.environ.get("NCCL_HOSTID", "")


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
    return bool(_amount("HOROVOD_ELASTIC", 0))


def stall_limits(environment: Mapping[str, str] = os.environ) -> StallLimits:
    if _amount("HOROVOD_STALL_CHECK_DISABLE", 0, environment):
        return StallLimits(math.inf, math.inf)
    return StallLimits(
        report=_amount("HOROVOD_STALL_CHECK_TIME_SECONDS", 60, environment),
        shutdown=_amount("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0, environment) or math.inf,
    )


def _amount(name: str, default: float, environment: Mapping[str, str] = os.environ) -> float:
    text = environment.get(name, "").strip()
    try:
        amount = float(text or default)
    except ValueError:
        amount = math.nan
    if not amount >= 0:
        raise ValueError(f"{name} must be a number that is not negative, not {text!r}.")
    return amount
