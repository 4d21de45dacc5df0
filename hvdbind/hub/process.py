"""Starting a hub."""

from __future__ import annotations

import json
import secrets
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from hvdbind.contract.launch import HubAddress


class HubProcess:
    """Listens on each of `addresses`. It lasts until it is released and its last client leaves."""

    def __init__(self, addresses: Sequence[str], link_seconds: float, secret: str = "") -> None:
        secret = secret or secrets.token_hex(32)
        with ExitStack() as stack:
            doors = [stack.enter_context(socket.create_server((at, 0))) for at in addresses]
            fds = [door.fileno() for door in doors]
            self.address = HubAddress(",".join(map(_endpoint, doors)), secret)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("server.py")],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        assert self._process.stdin
        self._input = self._process.stdin
        self._input.write(json.dumps([secret, link_seconds, fds]).encode() + b"\n")

    def release(self) -> None:
        self._input.close()

    def stop(self) -> None:
        with self._process:
            self._process.kill()


def _endpoint(door: socket.socket) -> str:
    address, port = door.getsockname()
    return f"{address}:{port}"
