"""The commands hvdrun and horovodrun."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from hvdbind.bootstrap.host import fill_standard_descriptors
from hvdbind.bootstrap.settings import HOROVOD_VERSION
from hvdbind.runner import flags, foreign_launcher, handover, signals
from hvdbind.runner.check_build import check_build
from hvdbind.runner.flags import UsageError
from hvdbind.runner.hosts import HERE
from hvdbind.runner.options import make_plan, parse
from hvdbind.runner.outbox import write_all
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
        return _launch(make_plan(options, as_horovodrun), options.command[0])
    except UsageError as error:
        flags.parser().exit(2, f"{flags.parser().format_usage()}hvdrun: error: {error}\n")
    except (OSError, ValueError) as error:
        _say(str(error))
        return 1


def _launch(plan: Plan, program: str) -> int:
    path = plan.rank_environment.get("PATH")
    if not shutil.which(program, path=path) and any(host.place == HERE for host in plan.hosts):
        hint = f" Try: python {program}" if program.endswith(".py") else ""
        raise UsageError(f"{program!r} is not on PATH, or is not an executable file.{hint}")
    if plan.handover == "mpi":
        return foreign_launcher.run(plan)
    if plan.handover:
        command, environment, *_ = handover.invocation_for(plan)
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
