"""hvdrun across hosts, through a real sshd."""

import json
import os
import signal

import psutil
import pytest

from harness.network import CABLE
from harness.preemption import SAVER, assert_saved, await_training, signal_all
from harness.programs import HVDRUN, eventually, launcher, require

AWKWARD = ["a b", "it's", '"$HOME"', "`id`; *", "", "line\nbreak", "é"]


@pytest.fixture
def hvdrun(programs, network):
    """Starts on alpha, and leaves the choice of interface to the launcher."""
    unset = ["env", "-u", "GLOO_SOCKET_IFNAME"]
    return [*network.on("alpha"), *unset, *HVDRUN, *network.ssh_flags]


@pytest.mark.parametrize("engine", ["gloo", "mpi", "openmpi"])
def test_arguments_and_variables_arrive_intact(programs, network, engine):
    program = programs.script(
        """
        import json, os, pathlib, socket, sys
        said = [sys.argv[1:], os.environ["AWKWARD"], os.environ["TAG"], os.getcwd()]
        print("said-out"), print("said-err", file=sys.stderr)
        pathlib.Path(socket.gethostname()).write_text(json.dumps(said))
        """
    )
    text, flags = " ".join(AWKWARD), ["--output-filename", "logs"]
    command = [*launcher(engine, "1+1", network), *flags, f"TAG={text}", *program, *AWKWARD]
    ran = programs.run(command, AWKWARD=text)
    for host in ("alpha", "beta"):
        said = json.loads((programs.folder / host).read_text())
        assert said == [AWKWARD, text, text, str(programs.folder)]
    for stream, shown in [("out", ran.stdout), ("err", ran.stderr)]:
        logs = [path.read_text() for path in programs.folder.glob(f"logs/**/rank.?/std{stream}")]
        assert [text.count(f"said-{stream}") for text in (shown, *logs)] == [2, 1, 1]


def test_ranks_on_every_host_save_when_every_process_is_signalled(programs, network):
    """On alpha they are hvdrun, ssh, the coordinator and an agent, and on beta an agent."""
    job = programs.start([*launcher("auto", "1+1", network), *programs.script(SAVER)])
    ranks = [psutil.Process(pid) for pid in await_training(programs, job, 2)]
    ours = {psutil.Process(job.pid), *psutil.Process(job.pid).children()}
    ours.update(rank.parent() for rank in ranks)
    assert len(ours) == 5
    signal_all(ours, signal.SIGUSR1)
    eventually(lambda: len(list(programs.folder.glob("*.SIGUSR1"))) == 2)
    signal_all(ours, signal.SIGTERM)
    programs.finish(job, 143)
    assert_saved(programs, 2)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ("echo 150000 100000 > cpu.max", "1"),
        ("mkdir cpu; echo 50000 > cpu/cpu.cfs_quota_us; echo 100000 > cpu/cpu.cfs_period_us", "1"),
        ("echo max 100000 > cpu.max", ""),
    ],
    ids=["cgroup v2", "cgroup v1", "no quota"],
)
def test_threads_follow_a_cpu_quota(programs, network, files, threads):
    """The cgroup's files are stand-ins, in a mount namespace of their own."""
    require(len(os.sched_getaffinity(0)) < 2 and "a quota cannot be below this machine's one core")
    pod = f'mount -t tmpfs tmpfs /sys/fs/cgroup; (cd /sys/fs/cgroup; {files}); exec "$@"'
    job = [*HVDRUN, "-np", "1", "sh", "-c", "echo $OMP_NUM_THREADS"]
    ran = programs.run(["unshare", "-m", "sh", "-ec", pod, "sh", *job])
    assert ran.stdout == f"[0]<stdout>:{threads}\n"


@pytest.mark.preloaded("gloo")
def test_a_host_file_logs_and_few_bytes_between_hosts(programs, network, hvdrun):
    (programs.folder / "hosts").write_bytes(b"# ours\r\n\r\n beta slots=2 \r\nalpha:2\r\nspare\r\n")
    program = programs.script(
        """
        import socket, numpy as np, hvdbind, hvdbind.numpy as hvd
        hvd.init()
        assert (hvd.allreduce(np.full(1 << 20, hvd.rank() + 1.0), op=hvd.Sum) == 10).all()
        print(socket.gethostname(), hvd.engine_name(), *hvdbind.topology())
        """
    )
    before = network.bytes_sent()
    flags = ["-np", "4", "--hostfile", "hosts", "--output-filename", "logs", "--verbose"]
    assert "starting rank 1 on beta" in programs.run([*hvdrun, *flags, *program]).stderr
    assert (programs.folder / "logs/rank.1/stdout").read_text() == "beta gloo 1 4 1 2 0 2\n"
    assert (programs.folder / "logs/rank.2/stdout").read_text() == "alpha gloo 2 4 0 2 1 2\n"
    # The 8 MiB cross once in each direction. A flat ring would take 12 MiB, and flat pairs 16.
    assert 16 << 20 < network.bytes_sent() - before < 18 << 20


def test_a_function_on_two_hosts(programs, network):
    port, key = network.ssh_flags[1::2]
    program = programs.script(
        f"""
        import socket, hvdbind
        hvdbind.alias_horovod()
        import horovod
        found = horovod.run(
            socket.gethostname, np=3, hosts="alpha:1,beta:2", ssh_port={port},
            ssh_identity_file={key!r}, network_interfaces=[{CABLE!r}],
        )
        assert found == ["alpha", "beta", "beta"]
        """
    )
    programs.run([*network.on("alpha"), *program])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-H alpha:1,gamma:1", "cannot start ranks on gamma: ssh: Could not resolve"),
        ("-H alpha:1,10.213.0.9:1 --start-timeout 1", "on 10.213.0.9: no answer in 1 s"),
        ("-H alpha:1,beta:1 -p 2223", "on beta: ssh: connect to host beta port 2223"),
        ("-H alpha:1,beta:1 -i /dev/null", "Permission denied"),
        ("-H alpha:1,beta:0", "the 1 slots of alpha:1, beta:0"),
        ("-H alpha:1,beta:1 --network-interface eth9", "alpha has no network interface eth9"),
        ("-H alpha:1,beta:1 --engine shm", "spans one host"),
    ],
)
def test_a_host_that_cannot_serve_is_named(programs, hvdrun, flags, message):
    assert message in programs.run([*hvdrun, "-np", "2", *flags.split(), "true"], None).stderr


def test_strangers_and_secrets(programs, network, hvdrun):
    """Garbage at the coordinator's port is ignored, and no command line holds the secret."""
    program = programs.script(
        """
        import os, pathlib, pickle, socket, time, numpy as np, hvdbind.numpy as hvd

        class Trap:
            def __reduce__(self):
                return open, ("unpickled", "w")

        def disturb():
            address, port = os.environ["HVDBIND_COORDINATOR"].split(":")
            for garbage in [b"", b"GET / HTTP/1.1", os.urandom(9999), pickle.dumps(Trap())]:
                strangers.append(socket.create_connection((address, int(port))))
                strangers[-1].sendall(garbage)

        strangers = []
        disturb()
        hvd.init()
        disturb()
        assert hvd.allreduce(np.full(99_999, hvd.rank() + 1), op=hvd.Sum)[-1] == 3
        if hvd.rank() == 1:
            pathlib.Path("draft").write_text(os.environ["HVDBIND_SECRET"])
            os.rename("draft", "secret")
        while not os.path.exists("seen"):
            time.sleep(0.02)
        """
    )
    job = programs.start([*hvdrun, "-np", "2", "-H", "alpha,beta", "--verbose", *program])
    eventually(lambda: (programs.folder / "secret").exists() or job.poll() is not None)
    secret = (programs.folder / "secret").read_text()
    roots = [psutil.Process(process.pid) for process in (job, network.sshds["beta"])]
    lines = [" ".join(p.cmdline()) for root in roots for p in [root, *root.children(True)]]
    assert any(line.startswith("ssh ") for line in lines) and len(secret) == 64
    (programs.folder / "seen").touch()
    assert secret not in "".join(lines) + programs.finish(job).stderr
    assert not (programs.folder / "unpickled").exists()


def test_mpi_takes_more_arguments(programs):
    flags = ["--mpi", "--mpi-args=-genv GREETING 'a b'", "-np", "2"]
    assert programs.run([*HVDRUN, *flags, "printenv", "GREETING"]).stdout.count("a b") == 2
