"""The hvdrun command."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

import hvdbind
from hvdbind.contract import settings
from hvdbind.runner import handover
from hvdbind.runner.check_build import check_build
from hvdbind.runner.supervisor import Interrupted, supervise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hvdrun",
        usage="hvdrun -np N [options] [--] command ...",
        description="Runs a command as the ranks of one job.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-np", "--num-proc", type=_count, metavar="N", help="the number of ranks")
    add("--engine", choices=settings.ENGINES, help=f"what runs the collectives ({settings.ENGINE})")
    add("--as-horovod", action="store_true", help="make `import horovod` give hvdbind")
    add("-cb", "--check-build", action="store_true", help="show which engines serve each framework")
    add("-v", "--version", action="version", version=hvdbind.__version__)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.check_build:
        print(check_build())
        return 0
    command = options.command[options.command[:1] == ["--"] :]
    if options.num_proc is None or not command:
        parser.error("give the number of ranks and a command, as in: hvdrun -np 2 python train.py")
    if not shutil.which(command[0]):
        hint = f" Try: python {command[0]}" if command[0].endswith(".py") else ""
        parser.error(f"{command[0]!r} is not on PATH, or is not an executable file.{hint}")
    try:
        engine = options.engine or settings.engine()
        environment = {**settings.environment(), settings.ENGINE: engine}
        if options.as_horovod:
            environment = settings.with_alias(environment)
        return _launch(command, options.num_proc, environment)
    except (OSError, ValueError) as error:
        parser.exit(1, f"hvdrun: {error}\n")


def _launch(command: list[str], size: int, environment: dict[str, str]) -> int:
    if environment[settings.ENGINE] == "horovod":
        command, environment = handover.horovodrun(command, size, environment)
        os.execve(command[0], command, environment)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        with tempfile.TemporaryDirectory(prefix="hvdbind-") as folder:
            failure = supervise(command, size, environment, folder)
    except Interrupted as interruption:
        return 128 + interruption.signal
    if failure is None:
        return 0
    print(f"hvdrun: {failure}", file=sys.stderr)
    return failure.exit_code


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Interrupted(number)
