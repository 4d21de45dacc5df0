"""What is measured, and how each job is started."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from timing import ALONE, OURS, UNCHECKED

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

from harness import network  # noqa: E402

CURRENT = Path(sys.executable).parent
WITH_HOROVOD, WITH_MXNET, WITH_TENSORFLOW, WITH_JAX = (
    ROOT / ".envs" / name / "bin" for name in ("horovod", "tox/bench-mxnet", "frameworks", "jax")
)

OPEN_MPI = ["env", "MPI4PY_LIBMPI=libmpi.so.40"]  # the system's. Without it, MPICH from pip


class Job(NamedTuple):
    """Peers that one launcher can start share their processes, and take turns more finely."""

    launcher: list[object]  # up to the program's interpreter
    peers: list[str]
    label: str = ""  # for its rows, if other jobs of the table have the same peers
    column: str = ""  # in place of its one peer's name
    hosts: int = 0  # how many of the tests' network namespaces it spans


class Table(NamedTuple):
    title: str
    program: list[str]
    jobs: list[Job]
    link: str = ""  # a queueing discipline, for the cables between hosts
    most_rounds: int = sys.maxsize


def hvdrun(*flags: str, ranks: int = 2, scripts: Path = CURRENT) -> list[object]:
    return [scripts / "python", "-m", "hvdbind.runner", f"-np={ranks}", *flags, scripts / "python"]


def spread(
    hosts: int, peers: list[str], *flags: str, each: int = 1, scripts: Path = CURRENT
) -> Job:
    slots = ",".join(f"{host}:{each}" for host in network.HOSTS[:hosts])
    launcher = hvdrun(*flags, "-H", slots, ranks=hosts * each, scripts=scripts)
    return Job(launcher, peers, f"{hosts} hosts", hosts=hosts)


def mpich(scripts: Path) -> list[object]:
    return [scripts / "mpiexec", "-n", 2, scripts / "python"]


def steps(title: str, framework: str, scripts: Path, horovod: list[object], *model: str) -> Table:
    jobs = [Job(hvdrun(scripts=scripts), [OURS, ALONE]), Job(horovod, ["horovod"])]
    return Table(f"A step on {title}", [f"{framework}_step.py", *model], jobs)


def compiled(title: str, scripts: Path, *program: str) -> Table:
    jobs = [Job(hvdrun(scripts=scripts), [OURS, ALONE])]
    return Table(f"A compiled step on {title}", list(program), jobs, most_rounds=3)


def finite(title: str, scripts: Path, *program: str) -> Table:
    jobs = [Job(hvdrun(scripts=scripts), [UNCHECKED, OURS])]
    return Table(f"The check for values that are not finite, on {title}", list(program), jobs)


open_mpi = [*OPEN_MPI, "mpirun.openmpi", "--allow-run-as-root", "-n", 2, CURRENT / "python"]
horovodrun = [WITH_MXNET / "horovodrun", "--gloo", "--network-interface=lo", "-np=2"]
torchrun = [CURRENT / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
LAUNCHERS = {
    "hvdrun": hvdrun(),
    "mpiexec": mpich(CURRENT),
    "mpirun": open_mpi,
    "torchrun": torchrun,
}
ONE_HOST_AND_RELAYS = [Job(hvdrun(), [], "shared memory"), Job(hvdrun("--gloo"), [], "relays")]

TABLES = {
    "collectives": Table(
        "Collectives on 2 ranks",
        ["collectives.py", "everything"],
        [
            Job(hvdrun(), [OURS, "Gloo"]),
            Job(open_mpi, ["Open MPI"]),
            Job(mpich(CURRENT), ["MPICH"]),
            Job(mpich(WITH_HOROVOD), ["horovod"]),
        ],
    ),
    "launchers": Table(
        "hvdbind on one host under each launcher",
        ["collectives.py", "with-messages"],
        [Job(launcher, [OURS], column=name) for name, launcher in LAUNCHERS.items()],
        most_rounds=3,
    ),
    "dtypes": Table("Allreduce by dtype", ["collectives.py", "dtypes"], [Job(hvdrun(), [OURS])]),
    "crowded": Table(
        "More ranks than cores",
        ["collectives.py", "crowded"],
        [Job(hvdrun(ranks=n), [OURS, "Gloo"], f"{n} ranks") for n in (4, 8)],
        most_rounds=3,
    ),
    "scaling": Table("Growth", ["scaling.py"], [Job(hvdrun(), [])], most_rounds=1),
    "in-flight": Table(
        "The cost of each op, with many in flight",
        ["in_flight.py"],
        [Job(hvdrun(), [tensors], tensors) for tensors in ("separate tensors", "one tensor")],
        most_rounds=3,
    ),
    "gil": Table(
        "An allreduce, by what the peer does after it has submitted its part",
        ["background.py", "gil"],
        ONE_HOST_AND_RELAYS,
        most_rounds=3,
    ),
    "idle": Table(
        "Processor time in an idle second, where 10 ms is 1% of a core",
        ["background.py", "idle"],
        ONE_HOST_AND_RELAYS,
        most_rounds=1,
    ),
    "torch": Table(
        "A step on torch 2.13",
        ["torch_step.py", "transformer"],
        [
            Job(hvdrun(), [OURS, ALONE, "DDP"], "hvdrun"),
            Job(mpich(CURRENT), [OURS, ALONE], "mpiexec"),
            *(spread(count, [OURS, ALONE, "DDP"]) for count in (2, 4)),
        ],
    ),
    "overlap": Table(
        "A step on 2 hosts that are joined at 1 Gbit/s, with each of its parts alone",
        ["overlap.py"],
        [spread(2, [])._replace(label="")],
        link="tbf rate 1gbit burst 256kb latency 50ms",
        most_rounds=3,
    ),
    "memory": Table(
        "The peak memory of a rank, with 72 MiB of gradients",
        ["peak_memory.py"],
        [
            job
            for peer in (ALONE, OURS, "DDP")
            for job in (Job(hvdrun(), [peer], "1 host"), spread(2, [peer]))
        ],
        most_rounds=1,
    ),
    "tiny": Table(
        "A step of 160 parameters of 8x8",
        ["torch_step.py", "tiny"],
        [
            Job(hvdrun(), [OURS, ALONE, "DDP"], "1 host"),
            *(spread(n, [OURS, ALONE, "DDP"]) for n in (2, 4, 16)),
        ],
        most_rounds=3,
    ),
    "hosts": Table(
        "Allreduce with one rank on each host",
        ["collectives.py", "hosts"],
        [spread(count, [OURS, "Gloo"]) for count in (2, 4, 16)],
        most_rounds=3,
    ),
    "torch-horovod": steps("torch 2.1", "torch", WITH_HOROVOD, mpich(WITH_HOROVOD), "transformer"),
    "horovod-hosts": Table(
        "A step on torch 2.1, across hosts",
        ["torch_step.py", "transformer"],
        [
            spread(2, [OURS, ALONE], scripts=WITH_HOROVOD),
            spread(2, ["horovod"], "--mpi", scripts=WITH_HOROVOD),
        ],
    ),
    "tensorflow": steps(
        "TensorFlow 2.15", "tensorflow", WITH_HOROVOD, mpich(WITH_HOROVOD), "plain"
    ),
    "mxnet": steps("MXNet 1.9.1", "mxnet", WITH_MXNET, [*horovodrun, WITH_MXNET / "python"]),
    "torch-compiled": compiled("torch 2.13", CURRENT, "torch_step.py", "compiled"),
    "xla": compiled("TensorFlow 2.22", WITH_TENSORFLOW, "tensorflow_step.py", "compiled"),
    "jax": compiled("JAX 0.10", WITH_JAX, "jax_step.py"),
    "finite-torch": finite("torch 2.13", CURRENT, "torch_step.py", "transformer"),
    "finite-tiny": finite("160 tiny parameters", CURRENT, "torch_step.py", "tiny"),
    "finite-tensorflow": finite("TensorFlow 2.22", WITH_TENSORFLOW, "tensorflow_step.py", "plain"),
    "finite-xla": finite("XLA", WITH_TENSORFLOW, "tensorflow_step.py", "compiled"),
    "finite-jax": finite("JAX 0.10", WITH_JAX, "jax_step.py"),
    "finite-mxnet": finite("MXNet 1.9.1", WITH_MXNET, "mxnet_step.py"),
    "durable": Table(
        "Commits of 216 MiB", ["durable_commit.py"], [Job(hvdrun(), [])], most_rounds=3
    ),
    "status": Table(
        "The time of hvdrun --status --stacks, by what a rank is doing",
        ["status_time.py"],
        [Job(hvdrun(), [], "1 host"), spread(4, [])],
        most_rounds=1,
    ),
    "psum": Table(
        "A jitted allreduce in JAX",
        ["jax_collectives.py"],
        [Job(hvdrun(scripts=WITH_JAX), [])],
        most_rounds=3,
    ),
    "sharded": Table(
        "A step through torch.distributed",
        ["sharded_step.py"],
        [Job(hvdrun(), [], "1 host"), spread(2, [])],
        most_rounds=3,
    ),
    "ping-pong": Table(
        "A message there and back",
        ["collectives.py", "ping-pong"],
        [
            Job(hvdrun(), [OURS, "Gloo"]),
            Job(open_mpi, ["Open MPI"]),
            Job(mpich(CURRENT), ["MPICH"]),
        ],
    ),
    "transports": Table(
        "Allreduce over each transport, and over its library alone",
        ["collectives.py", "large"],
        [
            Job(hvdrun("--gloo"), [OURS, "Gloo"], "Gloo"),
            Job(hvdrun("--mpi"), [OURS, "MPICH"], "MPICH"),
            Job([*OPEN_MPI, *hvdrun("--mpi")], [OURS, "Open MPI"], "Open MPI"),
        ],
    ),
    "link": Table(
        "Allreduce on 2 hosts of 2 ranks, over 400 Mbit/s",
        ["link.py", "cable"],
        [spread(2, [OURS, "Gloo"], each=2)._replace(label="")],
        link="tbf rate 400mbit burst 256kb latency 50ms",
        most_rounds=3,
    ),
    "control": Table(
        "What a rank sends to its relay and reads from it, in a step",
        ["control.py"],
        [Job(hvdrun("--gloo", ranks=n), [], f"{n} ranks") for n in (4, 16, 64)],
        most_rounds=1,
    ),
    "busiest": Table(
        "The busiest host's traffic for an allreduce of 4 B",
        ["busiest.py", network.CABLE],
        [spread(count, [OURS, "Gloo"]) for count in (4, 16)],
        most_rounds=1,
    ),
    "simulated": Table(
        "Simulated: the busiest relay's work in a step, at 4,096 ranks on 512 hosts",
        ["simulated.py"],
        [Job([CURRENT / "python"], [])],
        most_rounds=1,
    ),
}
