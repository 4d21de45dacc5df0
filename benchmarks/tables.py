"""What is measured, and how each job is started."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Callable, NamedTuple

from layouts import ends_of_curves, peers_in_columns, peers_in_rows
from plot import plot_curves, plot_ratios
from timing import (
    ALONE,
    BF16,
    DDP,
    DDP_POWERSGD,
    DDP_ZERO,
    DILOCO,
    LOCAL_SGD,
    OURS,
    POWERSGD,
    SHARDED,
    UNCHECKED,
    Figures,
)

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

from harness import network  # noqa: E402

CURRENT = Path(sys.executable).parent
WITH_HOROVOD, WITH_MXNET, WITH_TENSORFLOW, WITH_JAX, WITH_MPI4JAX = (
    ROOT / ".envs" / name / "bin"
    for name in ("horovod", "tox/bench-mxnet", "frameworks", "jax", "mpi4jax")
)

OPEN_MPI = ["env", "MPI4PY_LIBMPI=libmpi.so.40"]  # the system's. Without it, MPICH from pip


class Job(NamedTuple):
    """Peers that one launcher can start share their processes, and take turns more finely."""

    launcher: list[object]  # up to the program's interpreter
    peers: list[str]
    label: str = ""  # for its rows, if other jobs of the table have the same peers
    column: str = ""  # in place of its one peer's name
    hosts: int = 0  # how many of the tests' network namespaces it spans
    program: list[str] | None = None  # in place of its table's


class Table(NamedTuple):
    title: str
    program: list[str]
    jobs: list[Job]
    link: str = ""  # a queueing discipline, for the cables between hosts
    rounds: int = 1  # how often each job starts, which evens out the noise between jobs
    layout: Callable[[Figures], str] = peers_in_columns
    plot: Callable[[Figures, Path], None] | None = None


def hvdrun(*flags: str, ranks: int = 2, scripts: Path = CURRENT) -> list[object]:
    return [scripts / "python", "-m", "hvdbind.runner", f"-np={ranks}", *flags, scripts / "python"]


def spread(
    hosts: int, peers: list[str], *flags: str, each: int = 1, scripts: Path = CURRENT,
    label: str | None = None,
) -> Job:  # fmt: skip
    slots = ",".join(f"{host}:{each}" for host in network.HOSTS[:hosts])
    launcher = hvdrun(*flags, "-H", slots, ranks=hosts * each, scripts=scripts)
    return Job(launcher, peers, f"{hosts} hosts" if label is None else label, hosts=hosts)


def mpich(scripts: Path) -> list[object]:
    return [scripts / "mpiexec", "-n", 2, scripts / "python"]


def beside_horovod(label: str, scripts: Path, horovod: list[object], *program: str) -> list[Job]:
    return [
        Job(hvdrun(scripts=scripts), [OURS, ALONE], label, program=list(program)),
        Job(horovod, ["horovod"], label, program=list(program)),
    ]


def compiled(title: str, scripts: Path, *program: str) -> Table:
    jobs = [Job(hvdrun(scripts=scripts), [OURS, ALONE])]
    return Table(f"A compiled step on {title}", list(program), jobs)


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
GLOO_AND_MPI = [
    Job(hvdrun(), [OURS, "Gloo"]),
    Job(open_mpi, ["Open MPI"]),
    Job(mpich(CURRENT), ["MPICH"]),
]
ONE_HOST_AND_RELAYS = [Job(hvdrun(), [], "shared memory"), Job(hvdrun("--gloo"), [], "relays")]
TRANSFORMER = ["torch_step.py", "transformer"]
SLOW_LINK = "tbf rate 100mbit burst 32kb latency 50ms"
WITH_ADAM = [SHARDED, OURS, DDP_ZERO]

# Those of docs/performance.md, which has a place for each under its name.
ON_THE_PAGE = {
    "collectives": Table(
        "Collectives on 2 ranks",
        ["collectives.py", "everything"],
        [*GLOO_AND_MPI, Job(mpich(WITH_HOROVOD), ["horovod"])],
        rounds=3,
        plot=plot_ratios,
    ),
    "messages": Table(
        "A message there and back", ["collectives.py", "ping-pong"], GLOO_AND_MPI, rounds=3
    ),
    "halo": Table("A halo exchange in JAX", ["halo.py"], [Job(mpich(WITH_MPI4JAX), [])]),
    "hosts": Table(
        "Allreduce with one rank on each host",
        ["collectives.py", "hosts"],
        [spread(count, [OURS, "Gloo"]) for count in (2, 4)],
    ),
    "ddp": Table(
        "A step beside DDP",
        TRANSFORMER,
        [Job(hvdrun(), [OURS, ALONE, DDP], "1 host"), spread(2, [OURS, ALONE, DDP])],
    ),
    "horovod": Table(
        "A step beside Horovod",
        TRANSFORMER,
        [
            *beside_horovod("torch 2.1, 1 host", WITH_HOROVOD, mpich(WITH_HOROVOD), *TRANSFORMER),
            spread(2, [OURS, ALONE], scripts=WITH_HOROVOD, label="torch 2.1, 2 hosts"),
            spread(2, ["horovod"], "--mpi", scripts=WITH_HOROVOD, label="torch 2.1, 2 hosts"),
            *beside_horovod(
                "TensorFlow 2.15, 1 host",
                WITH_HOROVOD,
                mpich(WITH_HOROVOD),
                "tensorflow_step.py",
                "plain",
            ),
        ],
    ),
    "backend": Table(
        "A step through torch.distributed",
        ["backend_step.py"],
        [Job(hvdrun(), [], "1 host"), spread(2, [])],
    ),
    "slow-link": Table(
        "A step on 2 hosts that are joined at 100 Mbit/s",
        ["slow_link.py", network.CABLE],
        [
            spread(2, [OURS, BF16, POWERSGD, LOCAL_SGD, DDP, DDP_POWERSGD], label="2 ranks"),
            spread(2, [OURS, POWERSGD, LOCAL_SGD, DDP_POWERSGD], each=2, label="4 ranks"),
        ],
        link=SLOW_LINK,
        layout=peers_in_rows,
    ),
    "shard-state": Table(
        "A step with Adam, and the most state that a rank keeps",
        ["shard_state.py", "time"],
        [
            Job(hvdrun(), WITH_ADAM, "1 host"),
            spread(2, WITH_ADAM),
            Job(hvdrun(ranks=4), WITH_ADAM, "4 ranks", program=["shard_state.py", "state"]),
        ],
        layout=peers_in_rows,
    ),
    "learning": Table(
        "A language model on 2 hosts that are joined at 100 Mbit/s",
        ["learning.py"],
        [
            spread(2, [method], label="plain training" if method == OURS else method)
            for method in (OURS, LOCAL_SGD, DILOCO, POWERSGD, DDP_POWERSGD)
        ],
        link=SLOW_LINK,
        layout=ends_of_curves,
        plot=plot_curves,
    ),
}

ON_REQUEST = {
    "many-hosts": ON_THE_PAGE["hosts"]._replace(jobs=[spread(16, [OURS, "Gloo"])]),
    "mxnet": Table(
        "A step on MXNet beside Horovod",
        [],
        beside_horovod(
            "MXNet 1.9.1", WITH_MXNET, [*horovodrun, WITH_MXNET / "python"], "mxnet_step.py"
        ),
        rounds=3,
    ),
    "launchers": Table(
        "hvdbind on one host under each launcher",
        ["collectives.py", "with-messages"],
        [Job(launcher, [OURS], column=name) for name, launcher in LAUNCHERS.items()],
        rounds=3,
    ),
    "dtypes": Table("Allreduce by dtype", ["collectives.py", "dtypes"], [Job(hvdrun(), [OURS])]),
    "crowded": Table(
        "More ranks than cores",
        ["collectives.py", "crowded"],
        [Job(hvdrun(ranks=n), [OURS, "Gloo"], f"{n} ranks") for n in (4, 8)],
    ),
    "scaling": Table("Growth", ["scaling.py"], [Job(hvdrun(), [])]),
    "in-flight": Table(
        "The cost of each op, with many in flight",
        ["in_flight.py"],
        [Job(hvdrun(), [tensors], tensors) for tensors in ("separate tensors", "one tensor")],
    ),
    "gil": Table(
        "An allreduce, by what the peer does after it has submitted its part",
        ["background.py", "gil"],
        ONE_HOST_AND_RELAYS,
    ),
    "idle": Table(
        "Processor time in an idle second, where 10 ms is 1% of a core",
        ["background.py", "idle"],
        ONE_HOST_AND_RELAYS,
    ),
    "overlap": Table(
        "A step on 2 hosts that are joined at 1 Gbit/s, with each of its parts alone",
        ["overlap.py"],
        [spread(2, [], label="")],
        link="tbf rate 1gbit burst 256kb latency 50ms",
    ),
    "memory": Table(
        "The peak memory of a rank, with 72 MiB of gradients",
        ["peak_memory.py"],
        [
            job
            for peer in (ALONE, OURS, DDP)
            for job in (Job(hvdrun(), [peer], "1 host"), spread(2, [peer]))
        ],
    ),
    "tiny": Table(
        "A step of 160 parameters of 8x8",
        ["torch_step.py", "tiny"],
        [
            Job(hvdrun(), [OURS, ALONE, DDP], "1 host"),
            *(spread(n, [OURS, ALONE, DDP]) for n in (2, 4, 16)),
        ],
    ),
    "torch-compiled": compiled("torch 2.13", CURRENT, "torch_step.py", "compiled"),
    "xla": compiled("TensorFlow 2.22", WITH_TENSORFLOW, "tensorflow_step.py", "compiled"),
    "jax": compiled("JAX 0.10", WITH_JAX, "jax_step.py"),
    "finite-torch": finite("torch 2.13", CURRENT, *TRANSFORMER),
    "finite-tiny": finite("160 tiny parameters", CURRENT, "torch_step.py", "tiny"),
    "finite-tensorflow": finite("TensorFlow 2.22", WITH_TENSORFLOW, "tensorflow_step.py", "plain"),
    "finite-xla": finite("XLA", WITH_TENSORFLOW, "tensorflow_step.py", "compiled"),
    "finite-jax": finite("JAX 0.10", WITH_JAX, "jax_step.py"),
    "finite-mxnet": finite("MXNet 1.9.1", WITH_MXNET, "mxnet_step.py"),
    "durable": Table("Commits of 216 MiB", ["durable_commit.py"], [Job(hvdrun(), [])]),
    "status": Table(
        "The time of hvdrun --status --stacks, by what a rank is doing",
        ["status_time.py"],
        [Job(hvdrun(), [], "1 host"), spread(4, [])],
    ),
    "psum": Table(
        "A jitted allreduce in JAX",
        ["jax_collectives.py"],
        [Job(hvdrun(scripts=WITH_JAX), [])],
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
        [spread(2, [OURS, "Gloo"], each=2, label="")],
        link="tbf rate 400mbit burst 256kb latency 50ms",
    ),
    "control": Table(
        "What a rank sends to its relay and reads from it, in a step",
        ["control.py"],
        [Job(hvdrun("--gloo", ranks=n), [], f"{n} ranks") for n in (4, 16, 64)],
    ),
    "busiest": Table(
        "The busiest host's traffic for an allreduce of 4 B",
        ["busiest.py", network.CABLE],
        [spread(count, [OURS, "Gloo"]) for count in (4, 16)],
    ),
    "simulated": Table(
        "Simulated: the busiest relay's work in a step, at 4,096 ranks on 512 hosts",
        ["simulated.py"],
        [Job([CURRENT / "python"], [])],
    ),
}

TABLES = ON_THE_PAGE | ON_REQUEST
