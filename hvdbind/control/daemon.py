"""Starts a server, such as the coordinator, in a process of its own.

There no rank's work or death can delay it.
"""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hvdbind.bootstrap.host import fill_standard_descriptors
from hvdbind.bootstrap.launch import CoordinatorAddress
from hvdbind.control import links

# A scheduler sends these to every process, and the ranks still need collectives while they save.
_SURVIVED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_COMMAND = ["-I", "-S", "-X", "faulthandler", str(Path(__file__).with_name("daemon_main.py"))]
LAST_WORDS_SECONDS = 0.5

COORDINATOR_MODULE = "hvdbind.control.coordinator"


class Daemon:
    """It lasts until it is released, which ends its input, and its last client has left."""

    def __init__(
        self, title: str, module: str, listeners: Sequence[socket.socket], arguments: Sequence[Any]
    ) -> None:
        """The module's `main` gets the listeners and the arguments, which no other user can see."""
        fds = [listener.fileno() for listener in listeners]
        with ExitStack() as stack:
            # It may outlive us, so it must not inherit a pipe whose end a launcher awaits.
            errors, its_stderr = os.pipe()
            stack.callback(os.close, its_stderr)
            # A child inherits the mask, so it is safe even before Python has started in it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SURVIVED_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [sys.executable, *_COMMAND, module],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=its_stderr,
                pass_fds=fds,
                start_new_session=True,
            )
            self._copier = threading.Thread(
                target=self._copy_to_stderr,
                args=[errors, f"hvdbind {title}: ".encode()],
                name=f"hvdbind {title} stderr",
                daemon=True,
            )
            self._copier.start()
        assert self._process.stdin
        self._input = self._process.stdin
        with suppress(BrokenPipeError):  # it is dead already, which its clients will report
            self._input.write(json.dumps([fds, arguments]).encode() + b"\n")

    def _copy_to_stderr(self, source: int, prefix: bytes) -> None:
        """Writes to the descriptor: a daemon thread must not hold `sys.stderr`'s lock at exit."""
        with open(source, "rb", buffering=0) as lines:
            for line in lines:
                with suppress(OSError):
                    os.write(2, prefix + line)
        self._process.wait()

    def poll(self) -> int | None:
        """None while it runs, and then its exit status, which is negative for a signal."""
        return self._process.poll()

    def release(self) -> None:
        self._input.close()

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        self._copier.join(LAST_WORDS_SECONDS)


def listen(host: str) -> socket.socket:
    """On a free port of an address or a name. A name that has both kinds of address gets IPv4."""
    fill_standard_descriptors()
    family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
    return socket.create_server(address, family=family, backlog=4096)


def endpoint_of(listener: socket.socket) -> str:
    return links.endpoint(listener.getsockname())


class CoordinatorProcess(Daemon):
    def __init__(self, addresses: Sequence[str], link_seconds: float, secret: str = "") -> None:
        """Listens on each of `addresses`."""
        secret = secret or secrets.token_hex(32)
        with ExitStack() as stack:
            listeners = [stack.enter_context(listen(address)) for address in addresses]
            self.address = CoordinatorAddress(",".join(map(endpoint_of, listeners)), secret)
            super().__init__("coordinator", COORDINATOR_MODULE, listeners, [secret, link_seconds])
