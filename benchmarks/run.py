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

HERE = Path(__file__).resolve().parent
CURRENT = Path(sys.executable).parent
WITH_HOROVOD = HERE.parent / ".envs" / "horovod" / "bin"

OURS = "hvdbind"
ALONE = "no communication"


class Table(NamedTuple):
    title: str
    script: str
    peers: dict[str, Path]  # each with the environment that it runs in


TABLES = {
    "allreduce": Table(
        "Blocking allreduce: float32, sum, in place",
        "allreduce.py",
        {OURS: CURRENT, "horovod": WITH_HOROVOD, "gloo": CURRENT, "mpi4py": CURRENT},
    ),
    "torch": Table(
        "A training step on today's torch",
        "torch_step.py",
        dict.fromkeys([OURS, "ddp", ALONE], CURRENT),
    ),
    "torch-horovod": Table(
        "The same step on Horovod's torch",
        "torch_step.py",
        dict.fromkeys([OURS, "horovod", ALONE], WITH_HOROVOD),
    ),
}


def launcher(peer: str, scripts: Path, ranks: int) -> list[str]:
    if peer in ("horovod", "mpi4py"):
        return [str(scripts / "mpiexec"), "-n", str(ranks)]
    return [str(scripts / "python"), "-m", "hvdbind.runner", "-np", str(ranks)]


def measure(script: str, peer: str, scripts: Path, ranks: int) -> dict[str, float]:
    environment = {
        **os.environ,
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "HYDRA_IFACE", "UCX_NET_DEVICES"], "lo"),
        "OMP_NUM_THREADS": "1",
    }
    command = [*launcher(peer, scripts, ranks), str(scripts / "python"), str(HERE / script), peer]
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if ran.returncode:
            raise SystemExit(f"{peer} failed in {script}:\n{ran.stdout}{ran.stderr}")
        return json.loads(Path(folder, "seconds.json").read_text())


def show(table: Table, seconds: dict[str, dict[str, list[float]]]) -> None:
    print(f"\n{table.title} (in brackets: the time over hvdbind's)\n")
    print(f"| | {' | '.join(table.peers)} |\n|{'---|' * (len(table.peers) + 1)}")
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
            for peer, scripts in table.peers.items():
                for case, time in measure(table.script, peer, scripts, options.ranks).items():
                    seconds[case][peer].append(time)
        show(table, seconds)


if __name__ == "__main__":
    main()
