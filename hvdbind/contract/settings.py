"""The one module that reads the environment, when asked and never at import."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hvdbind.contract.launch import Launch, recognise

ENGINE = "HVDBIND_ENGINE"
ENGINES = ("auto", "shm", "mpi", "gloo", "horovod")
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


def stall_limits() -> StallLimits:
    if _amount("HOROVOD_STALL_CHECK_DISABLE", 0):
        return StallLimits(math.inf, math.inf)
    return StallLimits(
        report=_amount("HOROVOD_STALL_CHECK_TIME_SECONDS", 60),
        shutdown=_amount("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0) or math.inf,
    )


def _amount(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        amount = float(text or default)
    except ValueError:
        amount = math.nan
    if not amount >= 0:
        raise ValueError(f"{name} must be a number that is not negative, not {text!r}.")
    return amount
