"""`hvdbind.run`: a function as a job.

The call and its outcomes travel as pickles, in a folder that only this user can enter.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NoReturn, TypeVar

import cloudpickle

from hvdbind.contract import settings
from hvdbind.runner import handover
from hvdbind.runner.supervisor import supervise

T = TypeVar("T")


class RankTraceback(Exception):
    """Carries a rank's traceback, as the cause of its exception."""


def run(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 2,
) -> list[T]:
    """Calls `fn` in `num_proc` new processes, and returns their results in order of rank.

    If ranks fail, raises the exception of the first to do so.
    """
    return run_with(fn, args, kwargs, num_proc, sys.executable, None)


def run_with(
    fn: Callable[..., T],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    num_proc: int,
    python: str,
    log_folder: str | None,
) -> list[T]:
    if not callable(fn):
        raise TypeError(f"run takes a function, not {fn!r}.")
    if not isinstance(num_proc, int) or num_proc < 1:
        raise ValueError(f"num_proc must be a whole number from 1 up, not {num_proc!r}.")
    with tempfile.TemporaryDirectory(prefix="hvdbind-") as folder:
        with Path(folder, "call").open("wb") as file:
            pickle.dump(sys.path, file)  # first, as the call may refer to modules on it
            cloudpickle.dump((fn, tuple(args), dict(kwargs or {})), file)
        _launch([python, "-m", "hvdbind.runner.worker", folder], num_proc, folder, log_folder)
        results = [Path(folder, f"result.{rank}") for rank in range(num_proc)]
        for rank, result in enumerate(results):
            if not result.exists():
                raise RuntimeError(f"Rank {rank} exited before the function returned.")
        return [pickle.loads(result.read_bytes()) for result in results]


def _launch(command: list[str], size: int, folder: str, log_folder: str | None) -> None:
    environment = settings.environment()
    if settings.engine() == "horovod":
        command, environment = handover.horovodrun(command, size, environment)
        command[1:1] = ["--output-filename", str(log_folder)] if log_folder else []
        if status := subprocess.call(command, env=environment):
            errors = sorted(Path(folder).glob("error.*"), key=lambda path: path.stat().st_mtime_ns)
            _raise(errors[0] if errors else None, f"horovodrun exited with status {status}.")
    elif failure := supervise(command, size, environment, folder, log_folder):
        _raise(Path(folder, f"error.{failure.rank}"), str(failure))


def _raise(report: Path | None, otherwise: str) -> NoReturn:
    if report is None or not report.exists():
        raise RuntimeError(otherwise)
    text, pickled = pickle.loads(report.read_bytes())
    try:
        error = pickle.loads(pickled)
    except Exception:  # not every exception survives pickling
        error = RuntimeError(text.rstrip().rpartition("\n")[2])
    raise error from RankTraceback(text)
