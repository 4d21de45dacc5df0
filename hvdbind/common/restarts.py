"""Starts a worker's program again in the same process, for a state that is sharded.

The program has divided its model among the ranks of the old job, and only it can do that anew.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from typing import NoReturn

import psutil

from hvdbind.bootstrap import launch, settings

_FAILURES = "HVDBIND_FAILURES"  # or an error that always comes back would restart it for ever

_first_folder = os.path.realpath("/proc/self/cwd")  # which the command may be relative to


def check_possible() -> None:
    """For an elastic job."""
    if not settings.state_dir():
        raise RuntimeError(
            "The state is sharded, so a worker that is lost takes a part of it along. Give hvdrun "
            "--state-dir, from which the others then go on."
        )
    if launch.AGENT not in psutil.Process().environ():
        raise RuntimeError(
            "The state is sharded, so after a reset each worker must start its program again, "
            "which only those of hvdrun can. Use hvdrun, or keep the job's size fixed."
        )


def earlier_failures() -> list[str]:
    return list(json.loads(settings.environment().get(_FAILURES, "[]")))


def restart_program(failures: list[str]) -> NoReturn:
    """For a process that has left its job. The launcher takes it for the same worker."""
    for child in multiprocessing.active_children():  # such as a DataLoader's, which would linger
        child.kill()
        child.join()
    sys.stdout.flush()
    sys.stderr.flush()
    os.chdir(_first_folder)
    command = getattr(sys, "orig_argv", None) or psutil.Process().cmdline()
    variables = {**settings.environment(), _FAILURES: json.dumps(failures)}
    os.execve(sys.executable, [sys.executable, *command[1:]], variables)
