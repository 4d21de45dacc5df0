"""Who gets in at a relay's port. tests/core has the tests of what a relay does once they are in."""

import os
import socket
from contextlib import ExitStack

import pytest

from harness.programs import eventually
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.control import relay
from hvdbind.control.daemon import Daemon, endpoint_of, listen


def is_refused(port):
    try:
        socket.create_connection(port).close()
    except ConnectionError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def test_a_relay_ignores_strangers_and_closes_its_port_once_its_ranks_have_come():
    tree = relay.Tree("job", "secret", 1, 0.25, 5)
    with listen("127.0.0.1") as listener:
        port, address = listener.getsockname(), relay.RelayAddress("here", endpoint_of(listener))
        daemon = Daemon("relay", relay.__name__, [listener], [tree, "here", "1", "1", None])
    with ExitStack() as stack:
        stack.callback(daemon.stop)
        for garbage in [b"", b"GET / HTTP/1.1", os.urandom(9999)]:
            stack.enter_context(socket.create_connection(port)).sendall(garbage)
        with pytest.raises(HorovodInternalError, match="does not share this job's secret"):
            relay.connect(tree._replace(secret="a guess"), address, 1)
        with relay.connect(tree._replace(job="an earlier one"), address, 1) as stale:
            stale.settimeout(10)
            assert stale.recv(1) == b""
        with relay.connect(tree, address, 1) as link:
            eventually(lambda: is_refused(port))
            link.settimeout(10)
            link.sendall(b"\xff" * 8)  # not a frame, which the relay tells only a rank of its own
            assert b"a frame is too long" in link.recv(4096)
        daemon.release()
        eventually(lambda: daemon.poll() == 0)
