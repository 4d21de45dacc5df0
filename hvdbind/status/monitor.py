"""The monitor: a process that reads its host's board for the other hosts of a job.

It answers when none of the host's ranks could. It listens on no port: questions come through its
connection to the coordinator, and it ends with that.
"""

from __future__ import annotations

import json
import socket
from contextlib import closing, suppress

from hvdbind.bootstrap.group import socket_name
from hvdbind.control import links
from hvdbind.control.daemon import Daemon
from hvdbind.status import posting
from hvdbind.status.board import Boards, Contact
from hvdbind.status.survey import HostSurvey, pack


def join(endpoint: str, secret: str, serves_other_jobs: bool, link_seconds: float) -> None:
    """For a rank that has reached the coordinator. The first of each host starts the monitor."""
    if not posting.own:
        return
    job = posting.own.notice.job
    contact = Contact(endpoint, secret, job if serves_other_jobs else "")
    posting.post(contact=contact)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as seat, suppress(OSError):
        seat.bind(socket_name(f"monitor {job} {endpoint}"))
        # Connected from here, so that a question waits for a monitor that is still starting.
        with links.connect(endpoint, secret, link_seconds) as coordinator:
            links.watch_link(coordinator, link_seconds)
            links.send_frame(coordinator, json.dumps({"monitor": contact.channel}).encode())
            Daemon("monitor", __name__, [seat, coordinator], [job]).release()


def main(sockets: list[socket.socket], job: str) -> None:
    _seat, coordinator = sockets
    coordinator.settimeout(None)
    with suppress(OSError), closing(Boards()) as boards:
        boards.keep_only(job)  # which then outlasts its ranks
        while question := links.receive_frame(coordinator):
            survey = HostSurvey(boards, job, json.loads(question))
            links.send_frame(coordinator, pack(survey.finish()))
