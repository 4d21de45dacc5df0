"""What the ranks of an hvdrun job and their launcher tell each other, through each host's agent.

Ranks report events, and the launcher keeps the job's membership up to date. The agent serves both
on an abstract Unix socket, whose name is `Launch.agent`. So a job needs no file, and neither a full
disk nor a cleaned temporary folder can affect it.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import Launch

# A rank that fails leaves the job at once but may take a while to exit, so the ranks that it brings
# down can exit before it. Each says how many it saw go first, which tells cause from effect.
LEFT = "left"
JOINED = "joined"
DISAGREES = "disagrees"  # with a sentence on where the ranks of a failed job first did
# In an elastic job:
SEEKS_PLACE = "seeks place"  # in a generation after the one that it gives
HOLDS_STATE = "holds state"

# What a rank can ask of its agent.
TELL, FETCH, DELIVER = "tell", "fetch", "deliver"
MEMBERSHIP = "membership"  # the name to fetch it by


class Membership(NamedTuple):
    """Processes are known by their worker numbers, which are their ranks unless it is elastic."""

    members: list[int]  # in order of rank
    exited: list[int]  # or, in an elastic job, have left this generation
    generation: int = 0
    places: Sequence[Mapping[str, str]] = ()  # each member's variables in this generation
    outdated: bool = False  # the members should leave it at their next commit
    dismissed: Sequence[int] = ()
    lost_coordinators: int = 0  # before this generation

    def exited_ranks(self) -> set[int]:
        return {rank for rank, worker in enumerate(self.members) if worker in self.exited}


class Peer(NamedTuple):
    """The process at the other end of a Unix socket."""

    pid: int
    user: int
    group: int

    @classmethod
    def of(cls, connection: socket.socket) -> Peer:
        """Raises for another user's, since anyone can reach or take an abstract name."""
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer = cls(*struct.unpack("iII", credentials))
        if peer.user != os.geteuid():
            raise PermissionError("Another user's process holds this job's socket.")
        return peer


def ask_agent(address: str, request: Sequence[Any], payload: bytes = b"") -> bytes:
    """Returns once the agent has acted on the request. Raises OSError if the agent is gone."""
    with socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(None)  # whatever default the program has set
        agent.connect(f"\0{address}")
        Peer.of(agent)
        agent.sendall(json.dumps(request).encode() + b"\n" + payload, socket.MSG_NOSIGNAL)
        agent.shutdown(socket.SHUT_WR)
        _await_answer(agent)
        with agent.makefile("rb") as answer:
            if not answer.readline():
                raise ConnectionResetError("The agent ended before it answered.")
            return answer.read()


def _await_answer(agent: socket.socket) -> None:
    agent.settimeout(min(settings.stall_limits().report, threading.TIMEOUT_MAX) or None)
    try:
        agent.recv(1, socket.MSG_PEEK)
    except socket.timeout:
        logging.getLogger("hvdbind").warning(
            "hvdbind: stalled for %g s: waiting for hvdrun's agent on this host, which is stopped "
            "or overloaded.",
            agent.gettimeout(),
        )
    agent.settimeout(None)


def tell_launcher(launch: Launch, event: str, detail: Any) -> None:
    if launch.agent:
        with suppress(OSError):  # it may be gone
            ask_agent(launch.agent, [TELL, launch.process, event, detail])


def read_membership(address: str) -> Membership:
    return Membership(*json.loads(ask_agent(address, [FETCH, MEMBERSHIP])))
