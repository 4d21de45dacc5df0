"""Starts the ranks of one host, and sees to it that all of them end."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from hvdbind.contract.ledger import EXITED, Ledger
from hvdbind.runner import guardian
from hvdbind.runner.environment import rank_environment
from hvdbind.runner.output import Relay

POLL_SECONDS = 0.02
EXPLAIN_SECONDS = 1.0  # for the other ranks to notice a failure and end by themselves
STOP_SECONDS = 2.0  # between asking a rank to stop and killing it


class Interrupted(BaseException):
    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class Failure(NamedTuple):
    """The first rank to fail."""

    rank: int
    status: int  # negative for a signal
    last_words: str  # its error, if other ranks' output has buried it

    @property
    def exit_code(self) -> int:
        return self.status if self.status > 0 else 128 - self.status

    def __str__(self) -> str:
        how = f"exited with status {self.status}"
        if self.status < 0:
            how = f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        words = self.last_words and f" It said:\n{self.last_words}"
        return f"rank {self.rank} failed first: it {how}.{words}"


def supervise(
    command: Sequence[str],
    size: int,
    environment: Mapping[str, str],
    folder: str,
    log_folder: str | None = None,
) -> Failure | None:
    """Runs the job to its end. `folder` is private to it; `log_folder` gets its output too."""
    with ExitStack() as cleanup:
        ranks = _Ranks(folder, cleanup, Relay(log_folder))
        try:
            for rank in range(size):
                ranks.start(command, rank_environment(environment, rank, size, folder))
            ranks.watch(until_failure=True)
            ranks.watch(EXPLAIN_SECONDS)
        except (Interrupted, KeyboardInterrupt) as interruption:
            ranks.stop(getattr(interruption, "signal", signal.SIGINT))
            raise
        failed = {rank: status for rank, status in ranks.statuses.items() if status}
        ranks.stop(signal.SIGTERM)
    if not failed:
        return None
    first = min(failed, key=Ledger(folder).order_of_ending().index)
    buried = ranks.relay.last_to_complain != first
    return Failure(first, failed[first], ranks.relay.last_words(first) if buried else "")


class _Ranks:
    """Each rank leads a process group, so that its children end with it.

    No rank is reaped before its group is killed: until then its id cannot go to another process.
    """

    def __init__(self, folder: str, cleanup: ExitStack, relay: Relay) -> None:
        self.statuses: dict[int, int] = {}
        self.relay = relay
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cleanup = cleanup
        self._ledger = Ledger(folder)
        self._ledger.create()
        self._guardian = self._spawn(
            [sys.executable, "-I", "-S", guardian.__file__, folder], stdin=subprocess.PIPE
        )

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        rank, pipe = len(self._processes), subprocess.PIPE
        stdin = subprocess.DEVNULL if rank else None
        process = self._spawn(command, env=environment, stdin=stdin, stdout=pipe, stderr=pipe)
        assert process.stdout and process.stderr and self._guardian.stdin
        self._guardian.stdin.write(b"%d\n" % process.pid)
        self._processes.append(process)
        self.relay.add(rank, process.stdout, process.stderr)

    def _spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, bufsize=0, start_new_session=True, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(_signal_group, process, signal.SIGKILL)
        return process

    def watch(self, seconds: float = float("inf"), until_failure: bool = False) -> None:
        end = time.monotonic() + seconds
        while len(self.statuses) < len(self._processes) and time.monotonic() < end:
            self.relay.pump(POLL_SECONDS)
            for rank, process in enumerate(self._processes):
                if rank not in self.statuses and (status := _peek_status(process)) is not None:
                    self.statuses[rank] = status
                    self._ledger.record(rank, EXITED)
            if until_failure and any(self.statuses.values()):
                return

    def stop(self, first_signal: int) -> None:
        self._signal_all(first_signal)
        self._signal_all(signal.SIGCONT)  # a stopped rank could not act on it
        self.watch(STOP_SECONDS)
        self._signal_all(signal.SIGKILL)
        self.relay.finish()

    def _signal_all(self, number: int) -> None:
        for process in self._processes:
            _signal_group(process, number)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _peek_status(process: subprocess.Popen[bytes]) -> int | None:
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
