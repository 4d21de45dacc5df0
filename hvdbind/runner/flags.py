"""The flags of hvdrun: horovodrun's, and a few of our own."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import hvdbind
from hvdbind.bootstrap import settings
from hvdbind.runner.hosts import MOST_SLOTS, MOST_SLOTS_PER_HOST

# horovodrun lacks these, so they must not make one of its abbreviations ambiguous.
_OUR_OWN = (
    "--engine", "--as-horovod", "--report", "--grace-period", "--torch-distributed",
    "--status", "--stacks", "--json", "--state-dir", "--state-seconds", "--as-torch",
)  # fmt: skip


class UsageError(ValueError):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def split(self, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
        """The flags, spelled out in full, and the command.

        argparse's own abbreviations would also be tried on the arguments of the command.
        """
        given, rest = [], list(arguments)
        while rest and rest[0].startswith("-"):
            if (word := rest.pop(0)) == "--":
                break
            name, equals, value = word.partition("=")
            name = self._spell_out(name)
            action = None if equals else self._option_string_actions.get(name)
            count = 0 if action is None else 1 if action.nargs is None else int(action.nargs)
            given += [name + equals + value, *rest[:count]]
            del rest[:count]
        return given, rest

    def _spell_out(self, name: str) -> str:
        actions = self._option_string_actions
        if name in actions or name[:2] in actions:  # as in -p22
            return name
        fitting = [flag for flag in actions if flag.startswith(name)]
        fitting = [flag for flag in fitting if flag not in _OUR_OWN] or fitting
        if len({actions[flag] for flag in fitting}) > 1:
            self.error(f"{name} could mean {', '.join(fitting)}. Spell it out")
        return fitting[0] if fitting else name


def _count(text: str, least: int = 1, most: float = MOST_SLOTS) -> int:
    if not text.strip().isdecimal() or float(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
    if float(text) > most:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {most:,}")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return int(number) if number.is_integer() else number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")


def _folder(text: str) -> str:
    """The program may change its working directory."""
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a folder, not an empty text")
    return os.path.abspath(text)


def _mebibytes(text: str) -> int:
    return int(amount(text) * 2**20)


class Variable(NamedTuple):
    """A flag that only sets a variable for the ranks. One with no type is a switch."""

    flag: str
    name: str
    type: Any
    help: str = argparse.SUPPRESS  # for those that matter only to the Horovod engine


VARIABLES = [
    Variable("fusion-threshold-mb", "FUSION_THRESHOLD", _mebibytes, "the most that is fused"),
    Variable("hierarchical-allreduce", "HIERARCHICAL_ALLREDUCE", None, "within each host first"),
    Variable("gloo-timeout-seconds", "GLOO_TIMEOUT_SECONDS", amount, "for a link that is dead"),
    Variable("stall-check-warning-time-seconds", "STALL_CHECK_TIME_SECONDS", amount, "report"),
    Variable("stall-check-shutdown-time-seconds", "STALL_SHUTDOWN_TIME_SECONDS", amount, "fail"),
    Variable("timeline-filename", "TIMELINE", str, "write a trace for Perfetto"),
    Variable("timeline-mark-cycles", "TIMELINE_MARK_CYCLES", None),
    Variable("cycle-time-ms", "CYCLE_TIME", amount),
    Variable("cache-capacity", "CACHE_CAPACITY", amount),
    Variable("hierarchical-allgather", "HIERARCHICAL_ALLGATHER", None),
    Variable("torus-allreduce", "TORUS_ALLREDUCE", None),
    Variable("autotune", "AUTOTUNE", None),
    Variable("autotune-log-file", "AUTOTUNE_LOG", str),
    Variable("autotune-warmup-samples", "AUTOTUNE_WARMUP_SAMPLES", amount),
    Variable("autotune-steps-per-sample", "AUTOTUNE_STEPS_PER_SAMPLE", amount),
    Variable("autotune-bayes-opt-max-samples", "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", amount),
    Variable("autotune-gaussian-process-noise", "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", amount),
    Variable("mpi-threads-disable", "MPI_THREADS_DISABLE", None),
    Variable("num-nccl-streams", "NUM_NCCL_STREAMS", amount),
    Variable("thread-affinity", "THREAD_AFFINITY", str),
]
_WITHOUT_EFFECT = [
    "--disable-cache",
    "--log-with-timestamp",
    "--log-without-timestamp",
    "--log-hide-timestamp",
    "--no-log-hide-timestamp",
]


def parser() -> Parser:
    """An option whose destination is in capitals is a variable for the ranks."""
    flags = Parser(
        prog="hvdrun",
        usage="hvdrun -np N [options] [--] command ...\n"
        "       hvdrun --status [JOB] [--stacks] [--json]",
        description="Runs a command as the ranks of one job. Takes all of horovodrun's flags.",
        allow_abbrev=False,
    )
    add = flags.add_argument
    add("-np", "--num-proc", type=_count, metavar="N", help="the number of ranks")
    add("--engine", choices=settings.ENGINES, help=f"what runs the collectives ({settings.ENGINE})")
    library = flags.add_mutually_exclusive_group().add_argument
    for name in ("gloo", "mpi", "jsrun"):
        words = argparse.SUPPRESS if name == "jsrun" else f"--engine {name}"
        library(f"--{name}", dest="library", action="store_const", const=name, help=words)
    add("--as-horovod", action="store_true", help="make `import horovod` give hvdbind")
    as_torch = "run torch.distributed on hvdbind, in place of Gloo and NCCL"
    add("--as-torch", dest=settings.AS_TORCH, action="store_const", const=1, help=as_torch)
    add("--torch-distributed", action="store_true", help="add torchrun's variables to Horovod's")
    add("--config-file", metavar="YAML", help="defaults for the flags, in horovodrun's format")
    add("--grace-period", type=amount, metavar="SECONDS", help="to save after a signal (30)")
    add("-cb", "--check-build", action="store_true", help="show which engines serve each framework")
    add("-v", "--version", action="version", version=hvdbind.__version__)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    _add_status(flags.add_argument_group("a running job"))
    _add_hosts(flags.add_argument_group("hosts"))
    _add_output(flags.add_argument_group("output"))
    _add_elastic(flags.add_argument_group("elastic training"))
    _add_variables(flags.add_argument_group("the engine"))
    return flags


def _add_status(group: Any) -> None:
    add = partial(group.add_argument, action="store_true")
    add("--status", help="say what your jobs on this host are doing; JOB is an id or a pid")
    add("--stacks", help="with --status: add the stack of every thread")
    add("--json", help="with --status: for a program to read")


def _add_hosts(group: Any) -> None:
    add, where = group.add_argument, group.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", metavar="HOST:SLOTS,...", help="where to run; by default, here")
    where("-hostfile", "--hostfile", metavar="FILE", help="the same, a host to a line")
    where("--host-discovery-script", metavar="COMMAND", help="prints an elastic job's hosts")
    add("-p", "--ssh-port", type=partial(_count, most=65535), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--network-interface", "--network-interfaces", action="append", metavar="NAME,...")
    add("--start-timeout", type=amount, metavar="SECONDS", help="for reaching the hosts (30)")
    add("--mpi-args", default="", metavar="TEXT", help="more arguments for mpiexec")
    add("--binding-args", default="", metavar="TEXT", help=argparse.SUPPRESS)
    add("--tcp", dest="NCCL_IB_DISABLE", action="store_const", const=1, help=argparse.SUPPRESS)


def _add_output(group: Any) -> None:
    add = group.add_argument
    add("--output-filename", metavar="FOLDER", help="also write each rank's output there")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true")
    add("--log-level", dest="HOROVOD_LOG_LEVEL", type=str.upper, choices=settings.LOG_LEVELS)
    add("--report", dest=settings.REPORT, action="store_const", const=1, help="time each rank")
    add("--verbose", action="store_true", help="say what the launcher does")


def _add_elastic(group: Any) -> None:
    add = partial(group.add_argument, type=_count, metavar="N")
    add("--min-np", "--min-num-proc", help="go on while this many ranks are left")
    add("--max-np", "--max-num-proc", help="use no more slots than this")
    slots = partial(_count, most=MOST_SLOTS_PER_HOST)
    add("--slots-per-host", type=slots, help="for a host that the script gives without slots")
    resets = partial(_count, least=0, most=math.inf)
    add("--reset-limit", type=resets, help="fail after more resets than this")
    seconds = partial(add, type=amount, metavar="SECONDS")
    seconds("--elastic-timeout", help="how long to wait for enough ranks (600)")
    folder = "write commits there, and resume from them"
    add("--state-dir", dest=settings.STATE_DIR, type=_folder, metavar="DIR", help=folder)
    seconds("--state-seconds", dest=settings.STATE_SECONDS, help="between two writes (300)")
    seconds("--blacklist-cooldown-range", nargs=2, help="when to try a failed slot again (never)")


def _add_variables(group: Any) -> None:
    add = group.add_argument
    for flag, name, kind, words in VARIABLES:
        dest = f"HOROVOD_{name}"
        if kind:
            add(f"--{flag}", dest=dest, type=kind, metavar="X", help=words)
        else:
            add(f"--{flag}", dest=dest, action="store_const", const=1, help=words)
            add(f"--no-{flag}", dest=dest, action="store_const", const=0, help=argparse.SUPPRESS)
    stall_check = partial(add, dest="HOROVOD_STALL_CHECK_DISABLE", action="store_const")
    stall_check("--no-stall-check", const=1, help="neither report nor fail")
    stall_check("--stall-check", const=0, help=argparse.SUPPRESS)
    add(*_WITHOUT_EFFECT, action="store_true", help=argparse.SUPPRESS)
