"""The hvdrun command."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hvdbind.runner import flags, handover
from hvdbind.runner.check_build import check_build
from hvdbind.runner.flags import UsageError
from hvdbind.runner.hosts import HERE
from hvdbind.runner.options import make_plan, parse
from hvdbind.runner.plan import Plan
from hvdbind.runner.supervisor import Interrupted, supervise


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        if options.check_build:
            print(check_build())
            return 0
        return _launch(make_plan(options))
    except UsageError as error:
        flags.parser().exit(2, f"{flags.parser().format_usage()}hvdrun: error: {error}\n")
    except (OSError, ValueError) as error:
        flags.parser().exit(1, f"hvdrun: {error}\n")
    except Interrupted as interruption:
        return 128 + interruption.signal


def _launch(plan: Plan) -> int:
    program = plan.command[0]
    if any(host.place == HERE for host in plan.hosts) and not shutil.which(program):
        hint = f" Try: python {program}" if program.endswith(".py") else ""
        raise UsageError(f"{program!r} is not on PATH, or is not an executable file.{hint}")
    if plan.engine in handover.ENGINES:
        command, environment = handover.command_for(plan)
        if plan.verbose:
            print(f"hvdrun: handing over to {shlex.join(command)}", file=sys.stderr, flush=True)
        os.execve(command[0], command, environment)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    ending = supervise(plan, {})
    if ending.failure is None:
        return 0
    print(f"hvdrun: {ending.failure.message}", file=sys.stderr)
    return ending.failure.exit_code


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Interrupted(number)
