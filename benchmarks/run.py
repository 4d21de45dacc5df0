"""Runs hvdbind and its peers in turn, several times over, and prints medians and ratios.

make bench
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from timing import ALONE

HERE = Path(__file__).resolve().parent
CURRENT = Path(sys.executable).parent
WITH_HOROVOD = HERE.parent / ".envs" / "horovod" / "bin"
WITH_MXNET = HERE.parent / ".envs" / "tox" / "mxnet-horovod" / "bin"

OURS = "hvdbind"


class Job(NamedTuple):
    """Peers that one launcher can start share their processes, and take turns more finely."""

    scripts: Path  # the environment
    peers: list[str]


class Table(NamedTuple):
    title: str
    script: str
    jobs: list[Job]


TABLES = {
    "allreduce": Table(
        "Blocking allreduce: float32, sum, in place",
        "allreduce.py",
        [Job(CURRENT, [OURS, "gloo"]), Job(CURRENT, ["mpi4py"]), Job(WITH_HOROVOD, ["horovod"])],
    ),
    "torch": Table("A step on torch 2.13", "torch_step.py", [Job(CURRENT, [OURS, ALONE, "ddp"])]),
    "torch-horovod": Table(
        "A step on torch 2.1",
        "torch_step.py",
        [Job(WITH_HOROVOD, [OURS, ALONE]), Job(WITH_HOROVOD, ["horovod"])],
    ),
    "tensorflow": Table(
        "A step on TensorFlow 2.15",
        "tensorflow_step.py",
        [Job(WITH_HOROVOD, [OURS, ALONE]), Job(WITH_HOROVOD, ["horovod"])],
    ),
    "mxnet": Table(
        "A step on MXNet 1.9.1",
        "mxnet_step.py",
        [Job(WITH_MXNET, [OURS, ALONE]), Job(WITH_MXNET, ["horovod"])],
    ),
}


def launcher(job: Job, ranks: int) -> list[str]:
    if OURS in job.peers:
        return [str(job.scripts / "python"), "-m", "hvdbind.runner", "-np", str(ranks)]
    if job.scripts == WITH_MXNET:
        return [str(job.scripts / "horovodrun"), "--gloo", "--network-interface=lo", f"-np={ranks}"]
    return [str(job.scripts / "mpiexec"), "-n", str(ranks)]


def measure(script: str, job: Job, ranks: int) -> dict[str, dict[str, float]]:
    environment = {
        **os.environ,
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "HYDRA_IFACE", "UCX_NET_DEVICES"], "lo"),
        **dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"], "1"),
    }
    command = [*launcher(job, ranks), job.scripts / "python", HERE / script, *job.peers]
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if ran.returncode:
            raise SystemExit(f"{script} failed for {job.peers}:\n{ran.stdout}{ran.stderr}")
        return json.loads(Path(folder, "seconds.json").read_text())


def show(table: Table, seconds: dict[str, dict[str, list[float]]]) -> None:
    print(f"\n{table.title} (in brackets: the time over hvdbind's)\n")
    peers = [peer for job in table.jobs for peer in job.peers]
    print(f"| | {' | '.join(peers)} |\n|{'---|' * (len(peers) + 1)}")
    for case, by_peer in seconds.items():
        medians = {peer: statistics.median(times) for peer, times in by_peer.items()}
        cells = [
            duration(median) + ("" if peer == OURS else f" ({median / medians[OURS]:.2f}x)")
            for peer, median in medians.items()
        ]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for table in map(TABLES.get, options.only):
        seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(options.rounds):
            for job in table.jobs:
                for case, by_peer in measure(table.script, job, options.ranks).items():
                    for peer, time in by_peer.items():
                        seconds[case][peer].append(time)
        show(table, seconds)


if __name__ == "__main__":
    main()
