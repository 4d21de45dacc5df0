"""`hvdbind.run`: a function as a job.

The call and its outcomes travel as pickles, through ssh and folders that only this user can enter.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NoReturn, TypeVar

import cloudpickle

from hvdbind.runner import handover
from hvdbind.runner.hosts import HERE, assign
from hvdbind.runner.options import make_plan, parse
from hvdbind.runner.plan import Plan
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
    return run_with(fn, args, kwargs, num_proc, sys.executable, [])


def run_with(
    fn: Callable[..., T],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    num_proc: int,
    python: str,
    flags: list[str],
) -> list[T]:
    """`flags` are hvdrun's."""
    if not callable(fn):
        raise TypeError(f"run takes a function, not {fn!r}.")
    if not isinstance(num_proc, int) or num_proc < 1:
        raise ValueError(f"num_proc must be a whole number from 1 up, not {num_proc!r}.")
    plan = make_plan(parse([f"-np={num_proc}", *flags, python, "-m", "hvdbind.runner.worker"]))
    # The path comes first, as the call may refer to modules on it.
    call = pickle.dumps(sys.path) + cloudpickle.dumps((fn, tuple(args), dict(kwargs or {})))
    outcomes = _hand_over(plan, call) if plan.engine in handover.ENGINES else _run(plan, call)
    if None in outcomes:
        raise RuntimeError(f"Rank {outcomes.index(None)} exited before the function returned.")
    return [pickle.loads(pickle.loads(outcome)[1]) for outcome in filter(None, outcomes)]


def _run(plan: Plan, call: bytes) -> list[bytes | None]:
    ending = supervise(plan, {"call": call})
    if ending.failure:
        _raise([ending.failure.worker.outcome], ending.failure.message)
    return [worker.outcome for worker in ending.members]


def _hand_over(plan: Plan, call: bytes) -> list[bytes | None]:
    if plan.elasticity or set(assign(plan.hosts, plan.size)) != {HERE}:
        raise ValueError(
            f"On the {plan.engine} engine a function runs as a fixed job on this host. "
            "Leave the engine at auto, or start a script with hvdrun."
        )
    with tempfile.TemporaryDirectory(prefix="hvdbind-") as folder:
        Path(folder, "call").write_bytes(call)
        command, environment = handover.command_for(plan._replace(command=[*plan.command, folder]))
        if status := subprocess.call(command, env=environment):
            paths = sorted(Path(folder).glob("outcome.*"), key=lambda path: path.stat().st_mtime_ns)
            _raise(map(Path.read_bytes, paths), f"{command[0]} exited with status {status}.")
        paths = [Path(folder, f"outcome.{rank}") for rank in range(plan.size)]
        return [path.read_bytes() if path.exists() else None for path in paths]


def _raise(outcomes: Iterable[bytes | None], otherwise: str) -> NoReturn:
    """Raises the first exception among them."""
    for trace, pickled in map(pickle.loads, filter(None, outcomes)):
        if trace:
            try:
                error = pickle.loads(pickled)
            except Exception:  # not every exception survives pickling
                error = RuntimeError(trace.rstrip().rpartition("\n")[2])
            raise error from RankTraceback(trace)
    raise RuntimeError(otherwise)
