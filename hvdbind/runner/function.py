"""`hvdbind.run`: a function as a job.

The call and its outcomes travel as pickles, only between processes that hold the job's secret or
belong to this user.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NoReturn, TypeVar

import cloudpickle

from hvdbind.bootstrap.host import fill_standard_descriptors
from hvdbind.runner import handover
from hvdbind.runner.agent_server import AgentServer
from hvdbind.runner.backend import Backend
from hvdbind.runner.hosts import HERE, assign
from hvdbind.runner.options import make_plan, parse
from hvdbind.runner.plan import Plan
from hvdbind.runner.supervisor import supervise

T = TypeVar("T")

WORKER = "hvdbind.runner.worker"


class RankTraceback(Exception):
    """Carries a rank's traceback, as the cause of its exception."""


def run(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 2,
) -> list[T]:
    """Calls `fn(*args, **kwargs)` in `num_proc` new processes, and returns the results by rank.

    The function calls `init()` itself. If ranks fail, this raises the exception of the first to do
    so, with that rank's traceback as the cause. On the mpi and horovod engines it runs only on this
    host.

    Signals reach the ranks as under hvdrun, and one that ends the job takes effect here once the
    ranks have ended. They are caught only if this is called in the main thread.
    """
    return run_with(fn, args, kwargs, num_proc, sys.executable, ["--torch-distributed"])


def run_with(
    fn: Callable[..., T],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    num_proc: int,
    python: str,
    flags: list[str],
    prefers_mpi: bool = False,
) -> list[T]:
    """`flags` are hvdrun's. With `prefers_mpi`, mpiexec starts the ranks wherever it can."""
    plan, call = plan_for(fn, num_proc, python, flags), pickle_call(fn, args, kwargs, sys.path)
    may_use_mpi = prefers_mpi and plan.engine == "auto" and _is_fixed_here(plan)
    if may_use_mpi and handover.has_mpi(plan.environment):
        plan = plan._replace(handover="mpi")
    return results_of(_hand_over(plan, call) if plan.handover else drive(plan, call))


def plan_for(fn: Callable[..., Any], num_proc: int, python: str, flags: list[str]) -> Plan:
    if not callable(fn):
        raise TypeError(f"run takes a function, not {fn!r}.")
    if not isinstance(num_proc, int) or num_proc < 1:
        raise ValueError(f"num_proc must be a whole number from 1 up, not {num_proc!r}.")
    fill_standard_descriptors()
    options = parse([f"-np={num_proc}", *flags, python, "-m", WORKER])
    # Horovod's ways to run a function keep Horovod's environment.
    return make_plan(options)._replace(for_torch=options.torch_distributed)


def pickle_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    path: list[str] | None,
) -> bytes:
    """The ranks' `sys.path`, if any, comes first, as the call may refer to modules on it."""
    return pickle.dumps(path) + bytes(cloudpickle.dumps((fn, tuple(args), dict(kwargs or {}))))


def drive(
    plan: Plan, call: bytes, backend: Backend | None = None, hosts: Sequence[str] = ()
) -> list[bytes | None]:
    ending = supervise(plan, {"call": call}, backend, hosts)
    if ending.failure:
        _raise([ending.failure.worker.outcome], ending.failure.message)
    return [worker.outcome for worker in ending.members]


def results_of(outcomes: list[bytes | None]) -> list[Any]:
    if None in outcomes:
        raise RuntimeError(f"Rank {outcomes.index(None)} exited before the function returned.")
    return [pickle.loads(pickle.loads(outcome)[1]) for outcome in filter(None, outcomes)]


def _is_fixed_here(plan: Plan) -> bool:
    return not plan.elasticity and set(assign(plan.hosts, plan.size)) == {HERE}


def _hand_over(plan: Plan, call: bytes) -> list[bytes | None]:
    if not _is_fixed_here(plan):
        raise ValueError(
            f"On the {plan.engine} engine a function runs as a fixed job on this host. "
            "Leave the engine at auto, or start a script with hvdrun."
        )
    with AgentServer() as server:
        server.files["call"] = call
        worker = [*plan.command, server.address]
        status = handover.run(plan._replace(command=worker))
    if status:
        _raise(server.outcomes.values(), f"The {plan.handover} job ended with status {status}.")
    return [server.outcomes.get(rank) for rank in range(plan.size)]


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
