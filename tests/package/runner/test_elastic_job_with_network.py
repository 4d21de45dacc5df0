"""An elastic job over Gloo."""

import sys
from contextlib import suppress

import psutil
import pytest

from harness.elastic import COUNTER, steps_logged
from harness.programs import eventually, launcher
from hvdbind.control.daemon import COORDINATOR_MODULE as COORDINATOR


def test_losing_rank_0_the_coordinator_and_then_a_whole_host(programs, network):
    def kill(*words):
        processes = psutil.Process(job.pid).children(recursive=True)
        (found,) = (p for p in processes if set(words) <= words_of(p))
        found.kill()

    def words_of(process):
        with suppress(psutil.NoSuchProcess):  # the relay of a job that has just been reset
            return {*process.cmdline(), *map("=".join, process.environ().items())}
        return set()

    def steps():
        assert job.poll() is None, job.stderr.read()
        return steps_logged(programs.folder, each_once=False)[0]  # the kills come at any moment

    command = [*launcher("gloo", "2+1", network), "--min-np", "1", *programs.script(COUNTER)]
    job = programs.start(command, DEATHS="0@5", UNTIL="done")
    eventually(lambda: len(steps()) > 6, seconds=100)
    kill(COORDINATOR)
    before = len(steps())
    eventually(lambda: len(steps()) > before + 3)
    kill("HVDBIND_WORKER=1", command[-1])
    eventually(lambda: steps()[-1] == 1)
    (programs.folder / "done").touch()
    ran = programs.finish(job)
    sizes, pause = steps_logged(programs.folder, each_once=False)
    assert sizes[:7] == [3] * 5 + [2] * 2 and sizes[before + 2] == 2 and pause < 5
    assert "the job's coordinator is lost: it was ended by signal 9" in ran.stderr


@pytest.mark.parametrize("victim", ["relay", "worker"])
@pytest.mark.preloaded("gloo")
def test_a_death_while_the_ranks_connect_costs_one_reset(programs, victim):
    source = f"""
        import os, time, hvdbind.numpy as hvd
        from hvdbind.control import tree
        from hvdbind.transports import gloo

        def killed_relay(*arguments, start=tree.Daemon):
            tree.Daemon = start
            (relay := start(*arguments)).stop()
            return relay

        if ({victim!r}, os.environ["HVDBIND_WORKER"]) == ("relay", "0"):
            tree.Daemon = killed_relay
        if ({victim!r}, os.environ["HVDBIND_WORKER"]) == ("worker", "1"):
            gloo._Store.wait = gloo._Store.get = lambda *_: (time.sleep(0.5), os._exit(1))
        hvd.init()
        print("size", sum(hvd.allgather_object(1)), "in", os.environ["HVDBIND_GENERATION"])
        """
    command = [*launcher("gloo", 3), "--min-np", "2", *programs.script(source)]
    ran = programs.run(command, HOROVOD_GLOO_TIMEOUT_SECONDS="600")
    size = 3 if victim == "relay" else 2
    assert ran.stdout.count(f"size {size} in 2") == size


def test_a_host_that_cannot_be_reached_is_left_out(programs, network):
    flags = ["-H", "beta:1,gamma:2", "--min-np", "1"]
    ran = programs.run([*launcher("auto", "2+1", network), *flags, *programs.script(COUNTER)])
    assert "cannot start ranks on gamma" in ran.stderr
    assert steps_logged(programs.folder)[0] == [1] * 20


def test_kubeflows_elastic_command_and_discovery_script(programs, network):
    """The launcher's pod runs no rank. The script lists pods without slots, and at first none."""
    script = programs.folder / "discover_hosts.sh"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    source = """
        import socket, horovod.numpy as hvd
        hvd.init()
        print(sorted(hvd.allgather_object(socket.gethostname())))
        """
    horovodrun = [sys.executable, "-m", "hvdbind", "--as-horovod", "-m", "horovod.runner.launch"]
    flags = ["-np", "2", "--min-np", "1", "--max-np", "3", "--host-discovery-script", script]
    command = [*network.on("alpha"), *horovodrun, *network.ssh_flags, *flags]
    job = programs.start([*command, *programs.script(source)], GLOO_SOCKET_IFNAME="")
    assert any(b"there are 0 slots" in line for line in job.stderr)
    script.write_text("#!/bin/sh\necho beta\necho host3\n")
    assert programs.finish(job).stdout.count("['beta', 'host3']") == 2
