"""`hvdbind.spark.run` in place of `horovod.spark.run`."""

from __future__ import annotations

import importlib.util

if not importlib.util.find_spec("pyspark"):
    raise ImportError(
        "hvdbind.spark needs PySpark, which is not installed. Run: pip install pyspark"
    )

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import IO, Any, Callable, NoReturn, TypeVar

import pyspark

from hvdbind.runner import function
from hvdbind.runner.options import seconds_in
from hvdbind.runner.output import piped_to
from hvdbind.spark.backend import Tasks
from hvdbind.spark.estimators import EstimatorFinder

__all__ = ["run", "run_elastic"]

T = TypeVar("T")

START_TIMEOUT = "HOROVOD_SPARK_START_TIMEOUT"

sys.meta_path.append(EstimatorFinder())


def run(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[T]:
    """Calls `fn(*args, **kwargs)` on `num_proc` Spark tasks, and returns the results by rank.

    `num_proc` defaults to Spark's default parallelism. `start_timeout`, or else
    HOROVOD_SPARK_START_TIMEOUT, limits the wait for the tasks. Without either, a cluster's
    executors have 15 seconds to register.

    Each rank is a process of `executable`, by default the task's Python, with the variables in
    `env`. It sees the GPUs of all the job's tasks on its host, so `local_rank()` finds its own. All
    of the ranks' output has reached `stdout` and `stderr` when this returns, and
    `prefix_output_with_timestamp` puts the time before each line. `nics` names the network
    interfaces. A `verbose` above 1 also says what the driver does. `use_mpi`, `use_gloo` and
    `extra_mpi_args` have no effect, since Spark itself starts the ranks.

    Raises the exception of the first rank to fail, with its traceback as the cause; ValueError if
    the cluster has too few slots; TimeoutError if the tasks do not start; and RuntimeError if Spark
    cancels the job or loses a task.
    """
    if (context := pyspark.SparkContext._active_spark_context) is None:
        raise RuntimeError("There is no active SparkContext. Create a SparkSession first.")
    size = context.defaultParallelism if num_proc is None else num_proc
    flags = [
        f"--network-interface={name}" for name in ([nics] if isinstance(nics, str) else nics or ())
    ]
    flags += ["--verbose"] * (verbose > 1) + ["-prefix-timestamp"] * prefix_output_with_timestamp
    plan = function.plan_for(fn, size, sys.executable, ["--hosts", f"localhost:{size}", *flags])
    call = function.pickle_call(fn, args, kwargs, path=None)
    variables = {name: str(value) for name, value in (env or {}).items()}
    environment = {**plan.environment, **variables}  # the driver must know of the settings in it
    if start_timeout is None and environment.get(START_TIMEOUT):
        start_timeout = seconds_in(START_TIMEOUT, 0, environment)
    with ExitStack() as stack:
        streams = stdout or sys.stdout, stderr or sys.stderr
        out, err = (stack.enter_context(piped_to(stream)) for stream in streams)
        plan = plan._replace(environment=environment, assignments=variables, output=(out, err))
        tasks = stack.enter_context(closing(Tasks(context, plan, executable)))
        return function.results_of(function.drive(plan, call, tasks, tasks.start(start_timeout)))


def run_elastic(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises NotImplementedError, since elastic jobs run only under hvdrun and on Ray."""
    raise NotImplementedError(
        "hvdbind has no elastic jobs on Spark. For one of those, use hvdrun or Ray."
    )
