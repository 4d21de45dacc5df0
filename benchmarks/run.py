"""Runs hvdbind and its peers in turn, several times over, and prints medians and ratios.

make bench
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tables import CURRENT, ROOT, TABLES, Job, Table, network
from timing import MIB, Figures

INTERFACES = [
    "GLOO_SOCKET_IFNAME",
    "HYDRA_IFACE",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "OMPI_MCA_btl_tcp_if_include",
    "OMPI_MCA_oob_tcp_if_include",
]


def run_job(table: Table, job: Job) -> Figures:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        launcher, interface = job.launcher, "lo"
        if job.hosts:
            hosts = stack.enter_context(network.Network(folder, job.hosts))
            if table.link:
                stack.enter_context(hosts.shape(table.link))
            launcher = [*hosts.on("alpha"), *launcher[:-1], *hosts.ssh_flags, launcher[-1]]
            interface = network.CABLE
        environment = {
            **os.environ,
            **dict.fromkeys(INTERFACES, interface),
            **dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"], "1"),
            "JAX_PLATFORMS": "cpu",
            "PATH": f"{CURRENT}{os.pathsep}{os.environ['PATH']}",
        }
        script, *arguments = table.program
        command = [*map(str, launcher), ROOT / "benchmarks" / script, *arguments, *job.peers]
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if ran.returncode:
            raise SystemExit(f"{script} failed for {job.peers}:\n{ran.stdout}{ran.stderr}")
        return json.loads((folder / "figures.json").read_text())


def measure(table: Table, rounds: int) -> Figures:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job in table.jobs * min(rounds, table.most_rounds):
        for row, cells in run_job(table, job).items():
            for column, value in cells.items():
                samples[f"{job.label}, {row}" if job.label else row][job.column or column].append(
                    value
                )
    return {
        row: {column: statistics.median(values) for column, values in cells.items()}
        for row, cells in samples.items()
    }


def show(title: str, figures: Figures) -> None:
    columns = list(dict.fromkeys(column for cells in figures.values() for column in cells))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row, cells in figures.items():
        amount, first = size if row.endswith("bytes") else duration, cells[columns[0]]
        texts = {name: f"{amount(value)} ({value / first:.2f}x)" for name, value in cells.items()}
        texts[columns[0]] = amount(first)
        print(f"| {row} | {' | '.join(texts.get(name, '') for name in columns)} |", flush=True)


def duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f} µs"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def size(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    return f"{nbytes / 1024:.1f} KiB" if nbytes < MIB else f"{nbytes / MIB:.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE", help="also draw the table of collectives")
    options = parser.parse_args()
    for name in options.only:
        table = TABLES[name]
        if obstacle := any(job.hosts for job in table.jobs) and network.obstacle():
            print(f"\nSKIPPED: {table.title}: {obstacle}.")
            continue
        figures = measure(table, options.rounds)
        show(table.title, figures)
        if options.plot and name == "collectives":
            from plot import plot  # only this needs matplotlib

            plot(figures, options.plot)


if __name__ == "__main__":
    main()
