"""Runs hvdbind and its peers in turn, and writes the tables and plots of docs/performance.md.

make bench
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from layouts import ends_of_curves
from tables import CURRENT, ON_THE_PAGE, ROOT, TABLES, Job, Table, network
from timing import Figures

PAGE = ROOT / "docs" / "performance.md"
TIME_LIMIT = 600
INTERFACES = [
    "GLOO_SOCKET_IFNAME",
    "HYDRA_IFACE",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "OMPI_MCA_btl_tcp_if_include",
    "OMPI_MCA_oob_tcp_if_include",
]


class NotMeasured(Exception):
    """A job has failed, or cannot start on this machine."""


def run_job(table: Table, job: Job, time_limit: int) -> Figures:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        launcher, interface = job.launcher, "lo"
        if job.hosts:
            if obstacle := network.obstacle():
                raise NotMeasured(obstacle)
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
        script, *arguments = job.program or table.program
        # Unlike subprocess's own limit, this lets the launcher end its ranks.
        limited = ["timeout", "--verbose", "--foreground", "--kill-after=40", time_limit, *launcher]
        command = [*map(str, limited), ROOT / "benchmarks" / script, *arguments, *job.peers]
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if ran.returncode:
            raise NotMeasured(f"{script} failed for {job.peers}:\n{ran.stdout}{ran.stderr}")
        return json.loads((folder / "figures.json").read_text())


def measure(table: Table, time_limit: int = TIME_LIMIT) -> Figures:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job in table.jobs * table.rounds:
        for row, cells in run_job(table, job, time_limit).items():
            labelled = samples[f"{job.label}, {row}" if job.label else row]
            for column, value in cells.items():
                labelled[job.column or column].append(value)
    return {
        row: {column: statistics.median(values) for column, values in cells.items()}
        for row, cells in samples.items()
    }


def show(name: str, table: Table, time_limit: int, writes: bool) -> bool:
    """Returns whether it was measured. If not, the page keeps no figures of an earlier run."""
    began, figures = time.monotonic(), None
    try:
        figures = measure(table, time_limit)
        text = printed = table.layout(figures)
    except NotMeasured as reason:
        text, printed = "The last run could not measure this table.", f"NOT MEASURED: {reason}"
    print(f"\n{table.title}, after {time.monotonic() - began:.0f} s\n\n{printed}", flush=True)
    if writes:
        if figures and table.plot:
            table.plot(figures, PAGE.with_name(f"{name}.png"))
            text = f"![{table.title}]({name}.png)\n\n{text}"
        fill(name, text)
    return bool(figures)


def fill(name: str, text: str) -> None:
    """Replaces what the page has between the markers of that name, if it has them."""
    start, end = f"<!-- {name} -->", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if found:
        PAGE.write_text(f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}")


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"The figures are from a machine with {len(os.sched_getaffinity(0))} cores "
        f"({named[1] if named else platform.machine()}), Python {platform.python_version()} "
        f"and torch {version('torch')}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(TABLES),
        default=list(ON_THE_PAGE),
        metavar="TABLE",
        help="any of %(choices)s",
    )
    parser.add_argument("--rounds", type=int, help="start each job so often, and take medians")
    parser.add_argument("--time-limit", type=int, default=TIME_LIMIT, help="seconds for each job")
    parser.add_argument("--no-write", dest="writes", action="store_false", help="leave docs/ alone")
    options = parser.parse_args()
    if options.writes and set(options.only) >= set(ON_THE_PAGE):
        fill("machine", describe_machine())
    missing = []
    for name in options.only:
        table = TABLES[name]
        if table.layout is not ends_of_curves:  # whose runs have no points in common
            table = table._replace(rounds=options.rounds or table.rounds)
        if not show(name, table, options.time_limit, options.writes):
            missing.append(name)
    if missing:
        raise SystemExit(f"\nThese tables were not measured: {' '.join(missing)}")


if __name__ == "__main__":
    main()
