"""The coordinator admits only holders of the secret, outlasts signals, and shows its errors."""

import os
import signal
import subprocess
from contextlib import closing

import psutil
import pytest

from harness.programs import eventually
from hvdbind.common import HorovodInternalError
from hvdbind.control.daemon import CoordinatorProcess
from hvdbind.control.store import Connection


def test_a_wrong_secret_is_turned_away_and_takes_no_seat():
    coordinator = CoordinatorProcess(["127.0.0.1"], link_seconds=5)
    try:
        with pytest.raises(HorovodInternalError, match="does not share this job's secret"):
            Connection(coordinator.address._replace(secret="a guess"), "room", 1, 2, 5)
        first = Connection(coordinator.address, "room", 0, 2, 5)
        first.send(b"early")
        second = Connection(coordinator.address, "room", 1, 2, 5)
        assert next(second.records()) == next(first.records()) == (0, b"early")
        assert coordinator.address.secret not in repr(coordinator.address)
        first.close()
        second.close()
    finally:
        coordinator.stop()


def test_one_that_is_killed_as_it_starts_is_only_lost(monkeypatch):
    def killed(*arguments, start=subprocess.Popen, **options):
        (process := start(*arguments, **options)).kill()
        process.wait()
        return process

    monkeypatch.setattr(subprocess, "Popen", killed)
    coordinator = CoordinatorProcess(["127.0.0.1"], link_seconds=5)
    assert coordinator.poll() == -signal.SIGKILL
    coordinator.stop()


def start_coordinator():
    """Returns it with its process id."""
    earlier = set(psutil.Process().children())
    coordinator = CoordinatorProcess(["127.0.0.1"], link_seconds=30)
    (process,) = set(psutil.Process().children()) - earlier
    return coordinator, process.pid


def test_it_survives_a_schedulers_signals_from_its_first_instant():
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
    coordinator, pid = start_coordinator()
    try:
        for room in ("while it starts", "while it serves"):
            for number in numbers:
                os.kill(pid, number)
            with closing(Connection(coordinator.address, room, 0, 1, 30)) as connection:
                connection.send(room.encode())
                assert next(connection.records()) == (0, room.encode())
        assert coordinator.poll() is None
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) & set(numbers)
        coordinator.release()
        eventually(lambda: coordinator.poll() == 0)
    finally:
        coordinator.stop()


def test_a_rank_that_cannot_connect_is_told_what_became_of_the_coordinator():
    coordinator, pid = start_coordinator()
    try:
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(HorovodInternalError, match="The coordinator is stopped"):
            Connection(coordinator.address, "room", 0, 1, 0.05)
    finally:
        coordinator.stop()
    with pytest.raises(HorovodInternalError, match=r"The coordinator has ended.*loopback"):
        Connection(coordinator.address, "room", 0, 1, 30)


def test_an_error_in_the_coordinator_ends_it_and_is_shown(capfd):
    coordinator, _ = start_coordinator()
    try:
        with closing(Connection(coordinator.address, "room", 0, "not a size", 30)) as connection:
            assert not list(connection.records())
        eventually(lambda: coordinator.poll() == 1)
    finally:
        coordinator.stop()
    assert "hvdbind coordinator: TypeError" in capfd.readouterr().err


def test_a_crash_is_shown(capfd):
    coordinator, pid = start_coordinator()
    try:
        with closing(Connection(coordinator.address, "room", 0, 1, 30)):
            psutil.Process(pid).rlimit(psutil.RLIMIT_CORE, (0, 0))
            os.kill(pid, signal.SIGSEGV)
            eventually(lambda: coordinator.poll() == -signal.SIGSEGV)
    finally:
        coordinator.stop()
    assert "hvdbind coordinator: Fatal Python error: Segmentation fault" in capfd.readouterr().err
