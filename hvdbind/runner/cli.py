"""The commands hvdrun and horovodrun."""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.machinery import PathFinder

import hvdbind
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import LIBRARY_REMEDY, fill_standard_descriptors, usable_cores
from hvdbind.bootstrap.settings import HOROVOD_VERSION
from hvdbind.runner import flags, handover, signals
from hvdbind.runner.flags import UsageError
from hvdbind.runner.hosts import HERE
from hvdbind.runner.options import make_plan, parse
from hvdbind.runner.output import write_all
from hvdbind.runner.plan import Plan
from hvdbind.runner.supervisor import supervise


def horovodrun(arguments: Sequence[str] | None = None) -> int:
    """The stand-in's command. Like Horovod's, it prefers MPI's launcher and LSF's hosts."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) in (["-v"], ["--version"]):
        print(HOROVOD_VERSION)
        return 0
    return main(arguments, as_horovodrun=True)


def main(arguments: Sequence[str] | None = None, as_horovodrun: bool = False) -> int:
    fill_standard_descriptors()
    for number in set(signals.PASSED_ON).difference(signals.ignored()):
        signal.signal(number, _outside_the_job)
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        if options.check_build:
            write_all(1, os.fsencode(f"{check_build()}\n"))
            return 0
        if options.status:
            return _show_status(options)
        return _launch(make_plan(options, as_horovodrun), options.command[0])
    except UsageError as error:
        flags.parser().exit(2, f"{flags.parser().format_usage()}hvdrun: error: {error}\n")
    except (OSError, ValueError) as error:
        _say(str(error))
        return 1


def _show_status(options: Namespace) -> int:
    from hvdbind.status.command import show  # which needs the compiled core

    if len(options.command) > 1 or options.num_proc:
        raise UsageError("--status starts no job. It takes the id of one that is running")
    text = show("".join(options.command), options.stacks, options.json)
    with suppress(BrokenPipeError):  # as in a pipe to `head`
        write_all(1, f"{text}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))
    return 0


def _launch(plan: Plan, program: str) -> int:
    path = plan.rank_environment.get("PATH")
    if not shutil.which(program, path=path) and any(host.place == HERE for host in plan.hosts):
        hint = f" Try: python {program}" if program.endswith(".py") else ""
        raise UsageError(f"{program!r} is not on PATH, or is not an executable file.{hint}")
    if plan.handover == "mpi":
        return handover.run(plan)
    if plan.handover:
        with handover.invocation_for(plan) as (command, environment, *_):
            if plan.verbose:
                _say(f"handing over to {shlex.join(command)}")
            os.execve(command[0], command, environment)
    ending = supervise(plan, {})
    if ending.failure is None:
        return 0
    _say(ending.failure.message)
    return ending.failure.exit_code


def _say(text: str) -> None:
    with suppress(OSError):  # the exit status still tells
        write_all(2, os.fsencode(f"hvdrun: {text}\n"))


def _outside_the_job(number: int, frame: object) -> None:
    """Before the ranks start, and after they have ended."""
    if number in signals.ENDING:
        for each in signals.PASSED_ON:  # or one that came as Python exits would change the status
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)


# `hvdrun --check-build`: which engine can serve which framework, and why not.

FRAMEWORKS = ("torch", "tensorflow", "mxnet", "jax", "numpy")
ENGINES = {"native": "shm", "horovod": "horovod"}

_PROBE = """
import importlib, sys
framework, engine = sys.argv[1:]
try:
    from hvdbind.common.extension import framework_obstacle
    from hvdbind.engines import horovod_obstacle
    problem = framework_obstacle(framework) or (engine == "horovod" and horovod_obstacle(framework))
    if problem:
        raise ImportError(problem)
    importlib.import_module(f"hvdbind.{framework}")
except ImportError as error:
    print(error)
    sys.exit(1)
"""
_NO_HOROVOD = "Horovod is not installed. The native engine does not need it."


def check_build() -> str:
    folders = [folder for folder in sys.path if folder != settings.ALIAS_FOLDER]
    engines = list(ENGINES) if PathFinder.find_spec("horovod", folders) else ["native"]
    cells = list(itertools.product(FRAMEWORKS, engines))
    with ThreadPoolExecutor(usable_cores()) as pool:
        gaps = dict(zip(cells, pool.map(_gap, cells)))
    for cell in itertools.product(FRAMEWORKS, ENGINES):
        gaps.setdefault(cell, _NO_HOROVOD)
    rows = [["", *ENGINES]]
    rows += [[f, *("no" if gaps[f, engine] else "yes" for engine in ENGINES)] for f in FRAMEWORKS]
    table = ["".join(f"{cell:12}" for cell in row).rstrip() for row in rows]
    hosts = _across_hosts(has_gloo=not gaps["torch", "native"])
    reasons = [f"\n{gap}" for gap in dict.fromkeys(gaps.values()) if gap]
    return "\n".join([f"hvdbind {hvdbind.__version__}\n", *table, "", *hosts, *reasons])


def _across_hosts(has_gloo: bool) -> list[str]:
    found = {"gloo": has_gloo, "mpi": handover.has_mpi(settings.environment())}
    serving = " or ".join(name for name, is_there in found.items() if is_there)
    line = f"Several hosts on the native engine: {f'yes, with {serving}' if serving else 'no'}."
    return [line] if has_gloo else [line, LIBRARY_REMEDY]


def _gap(cell: tuple[str, str]) -> str | None:
    """Asks a process of its own, as a broken extension can crash on import."""
    framework, engine = cell
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE, framework, engine],
        env={**settings.environment(), settings.ENGINE: ENGINES[engine]},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode == 0:
        return None
    crash = f"{framework} on {engine} crashes on import (status {probe.returncode}). Reinstall it."
    return probe.stdout.strip() or crash
