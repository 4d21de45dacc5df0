"""Runs mpiexec or horovodrun as a child, and relays its output, the input and signals.

mpiexec tags each piece of output as it comes, so the lines of ranks that print at once are mixed.
Here the tags give each piece back to its rank, and the lines are put together as in any other job.
"""

from __future__ import annotations

import os
import re
import select
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack, closing, suppress

import psutil

from hvdbind.runner import handover
from hvdbind.runner.lifeline import Lifeline
from hvdbind.runner.output import HOLD_SECONDS, PIPE_BYTES, Relay
from hvdbind.runner.plan import Plan
from hvdbind.runner.signals import Signals

POLL_SECONDS = 0.02
BUSY_HOLD_SECONDS = 1.0  # while output streams in, the end of a line may be queued behind it

_HELPERS = re.compile(r"hydra_|pmi_proxy|orted|prted|ssh$")
_TAG_START = re.compile(rb"\[[\d,]*(\](<[a-z]*(>:?)?)?)?\Z")


def run(plan: Plan) -> int:
    """Returns the launcher's exit status. A signal that ends the job is raised again here."""
    invocation = handover.invocation_for(plan)
    relay = Relay(
        plan.size, plan.log_folder if invocation.tag else None, plan.timestamps, plan.output
    )
    if plan.verbose:
        relay.say(f"handing over to {shlex.join(invocation.command)}")
    for rank in range(plan.size):
        relay.add(rank)
    with Signals() as signals, closing(relay), ExitStack() as stack:
        lifeline = stack.enter_context(closing(Lifeline()))
        # In a session of its own, or it would get Ctrl-C twice and take that for an order to kill.
        process = subprocess.Popen(
            invocation.command,
            bufsize=0,
            env=invocation.environment,
            stdin=subprocess.PIPE if os.isatty(0) else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline.descriptor],
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        lifeline.tie(process.pid)
        _Attendant(process, invocation, relay, signals).attend()
    if relay.is_broken():
        raise BrokenPipeError("the reader of the output has ended.")
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


class _Untagger:
    """Gives each piece of one of the launcher's streams to the rank that wrote it.

    A piece runs from a tag to the next tag or the end of the line. The rest is the launcher's own.
    """

    def __init__(self, stream: int, invocation: handover.Invocation, relay: Relay) -> None:
        self._stream, self._invocation, self._relay = stream, invocation, relay
        self._rank: int | None = None  # whose piece is unfinished
        self._held = b""  # what may be the start of a tag

    def feed(self, data: bytes) -> None:
        """No data means that no more is waiting, and so that no tag is half read."""
        tag, text = self._invocation.tag, (self._held + data).replace(self._invocation.filler, b"")
        start = _TAG_START.search(text) if data else None
        cut = start.start() if start else len(text)
        text, self._held = text[:cut], text[cut:]
        untagged, *pieces = tag.split(text) if tag else [text]
        self._deliver(untagged)
        for rank, piece in zip(pieces[::2], pieces[1::2]):
            self._rank = int(rank)
            self._deliver(piece)

    def _deliver(self, text: bytes) -> None:
        if text and self._rank is not None:
            line, end, text = text.partition(b"\n")
            self._relay.feed(self._rank, self._stream, line + end)
            self._rank = None if end else self._rank
        if text:
            self._relay.feed_unlabelled(self._stream, text)


class _Attendant:
    def __init__(
        self, process: subprocess.Popen[bytes], invocation: handover.Invocation, relay: Relay,
        signals: Signals,
    ) -> None:  # fmt: skip
        assert process.stdout and process.stderr
        self._process, self._relay, self._signals = process, relay, signals
        self._streams = {
            pipe.fileno(): _Untagger(stream, invocation, relay)
            for stream, pipe in enumerate([process.stdout, process.stderr], 1)
        }
        self._typed = b""  # which the launcher has yet to take
        self._has_lost_reader = False
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)

    def attend(self) -> None:
        while self._process.poll() is None:
            if self._relay.is_full():
                time.sleep(POLL_SECONDS)
            else:
                self._relay_output(POLL_SECONDS)
            self._relay_typing()
            self._pass_signals_on()
        self._relay_output(0)
        for untagger in self._streams.values():
            untagger.feed(b"")
        self._relay.end_lines()
        while not (self._relay.is_drained() or self._signals.repeated):
            time.sleep(POLL_SECONDS / 10)
            self._pass_signals_on()

    def _relay_output(self, seconds: float) -> None:
        ready = _readable(list(self._streams), seconds)
        for descriptor, untagger in list(self._streams.items()):
            data = os.read(descriptor, PIPE_BYTES) if descriptor in ready else b""
            if data or descriptor in ready or not ready:
                untagger.feed(data)
            if descriptor in ready and not data:
                del self._streams[descriptor]
        self._relay.release(BUSY_HOLD_SECONDS if ready else HOLD_SECONDS)

    def _relay_typing(self) -> None:
        """Open MPI reads only its own terminal. In the background, typing is for the shell."""
        pipe = self._process.stdin
        if pipe is None or pipe.closed:
            return
        with suppress(OSError):
            if not self._typed and _is_in_foreground() and _readable([0], 0):
                self._typed = os.read(0, PIPE_BYTES)
                if not self._typed:
                    pipe.close()
            if self._typed:
                self._typed = self._typed[os.write(pipe.fileno(), self._typed) :]

    def _pass_signals_on(self) -> None:
        while number := self._signals.take():
            if number == signal.SIGTSTP:
                self._suspend()
            else:
                self._process.send_signal(number)
        if self._signals.ending:
            self._relay.lose_patience()
        if self._signals.repeated:
            self._process.kill()
        if self._relay.is_broken() and not self._has_lost_reader:
            self._has_lost_reader = True
            self._process.terminate()

    def _suspend(self) -> None:
        """Ranks on other hosts go on until they need one of these."""
        stopped = []
        with suppress(psutil.Error):
            # Not the launcher's own helpers, which must end the ranks if this process is killed.
            everyone = psutil.Process(self._process.pid).children(recursive=True)
            stopped = [process for process in everyone if not _HELPERS.match(process.name())]
        for process in stopped:
            with suppress(psutil.Error):
                process.suspend()
        self._signals.suspend()
        for process in stopped:
            with suppress(psutil.Error):
                process.resume()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # the terminal is not this session's, so it has no background either
        return True


def _readable(descriptors: list[int], seconds: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}
