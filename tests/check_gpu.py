"""What `make gpu` runs: every check of the CUDA path, with one report in the folder it is given."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import gpu_kit

if __name__ == "__main__":
    gpu_kit.use()

import psutil
import torch

from harness.programs import HVDRUN, ROOT, TESTS, VARIANTS, kill_tree

REHEARSING = os.environ.get("REHEARSAL") == "1"
PACE = 4 if REHEARSING else 1  # the simulation is slow, and shares its cores with other tests
TOTAL_SECONDS = 560 * PACE
CHECK_SECONDS = 150 * PACE
RESERVED_SECONDS = 20  # for each later check, so that one that hangs leaves the others some time
OUTPUT_CHARACTERS = 20_000


class Check(NamedTuple):
    title: str
    arguments: list[str]  # Python's
    needs_nccl: bool = False  # staged ops give the same values, so a pass alone proves too little
    has_figures: bool = False
    is_vital: bool = False  # so that no later check can pass without it


class Result(NamedTuple):
    check: Check
    failure: str = ""
    seconds: float = 0
    path: str = ""
    output: str = ""


def tests(title, route, *paths):
    options = ["-v", "--maxfail=5", "--framework", f"cuda-{route}", "--ranks", "2"]
    return Check(
        title, ["-m", "pytest", "-p", "no:cacheprovider", *options, *paths], route == "nccl"
    )


def timings(title, table, needs_nccl=True):
    return Check(title, ["benchmarks/gpu_tables.py", table], needs_nccl, has_figures=True)


ROUTES, STREAMS, FAULTS = (
    f"tests/package/engines/native/test_gpu_{subject}_with_cuda.py"
    for subject in ("routes", "streams", "faults")
)
TRAINING = "tests/package/torch/test_optimizer_with_cuda.py"
BACKEND = "tests/package/torch/distributed/test_streams_with_cuda.py"
NOT_FINITE = "tests/package/training/test_finite_with_cuda.py"
LOADING = f"""
try:
    import hvdbind._native
except ImportError as error:
    raise SystemExit(f"The compiled core does not load: {{error}}\\n" + {gpu_kit.REMEDY!r})
"""
OVER_NCCL = [f"{name}={value}" for name, value in VARIANTS["cuda-nccl"].items()]
COUNTING = [*HVDRUN[1:], "-np", "2", *OVER_NCCL, sys.executable, "benchmarks/cuda_costs.py"]
CHECKS = [
    Check("The build", gpu_kit.BUILD, is_vital=True)
    if gpu_kit.builds_here()
    else Check("A core that was built elsewhere", ["-c", LOADING], is_vital=True),
    tests("Conformance, staged", "staged", "tests/conformance"),
    tests("Conformance over NCCL", "nccl", "tests/conformance"),
    tests("Routes, streams and graph capture over NCCL", "nccl", ROUTES, STREAMS),
    tests("Training over NCCL", "nccl", TRAINING, NOT_FINITE),
    tests("torch.distributed and DDP's overlap over NCCL", "nccl", BACKEND),
    tests(
        "Streams, training and the backend, staged", "staged", ROUTES, STREAMS, TRAINING, BACKEND
    ),
    tests("Deaths, stalls and exits", "nccl", FAULTS),
    Check("What a step adds", COUNTING, needs_nccl=True, has_figures=True),
    timings("ResNet-50's gradients beside DDP", "resnet50"),
    timings("A transformer's step beside DDP", "transformer"),
    timings("CPU ranks beside their peers", "cpu", needs_nccl=False),
]


def run(check, seconds):
    """The output goes to a file, since a stray rank would hold a pipe open."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, counts = Path(folder, "log"), Path(folder, "counts")
        counts.touch()
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", *check.arguments],
                cwd=ROOT, env=environment(counts),
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
        try:
            failure = f"exit status {process.returncode}" if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            failure = f"stopped after {seconds:.0f} s"
        finally:
            kill_tree(process)
        calls_by_rank = list(map(int, counts.read_text().split()))
        text = log.read_text(errors="replace")
    if calls := sum(calls_by_rank):
        path = f"NCCL, {calls:,} calls"
    else:
        path = "staged" if calls_by_rank else ""
        failure = failure or ("no op went over NCCL" if check.needs_nccl else "")
    return Result(check, failure, time.monotonic() - started, path, text)


def environment(counts):
    """Jobs start in folders of their own, so the paths must be absolute."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        "TEST_TIME_LIMIT": str(45 * PACE),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # an image's plugins may not fit this pytest
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [ROOT, TESTS, *given])),
        "NCCL_CALLS_FILE": str(counts),
    }


def run_all(checks, total_seconds):
    deadline = time.monotonic() + total_seconds
    for index, check in enumerate(checks, 1):
        left = deadline - time.monotonic() - RESERVED_SECONDS * (len(checks) - index)
        yield (result := run(check, max(min(left, CHECK_SECONDS), 1)))
        if result.failure and check.is_vital:
            return


def heading():
    if REHEARSING:
        title, cards = "A REHEARSAL on a simulated GPU, which proves nothing about a GPU", "none"
    else:
        title = "hvdbind on a GPU"
        found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        cards = ", ".join(f"{card.name} ({card.total_memory >> 20:,} MiB)" for card in found)
    driver = Path("/proc/driver/nvidia/version")
    has_nccl = torch.distributed.is_nccl_available()
    facts = {
        "Cards": cards,
        "Driver": driver.read_text().splitlines()[0] if driver.exists() else "unknown",
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none",
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "Host": f"{platform.platform()}, {len(psutil.Process().cpu_affinity())} cores",
    }
    lines = [f"# {title}", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    if torch.cuda.device_count() == 1:
        lines += ["", "The ranks share the card, and NCCL connects them as hosts, over loopback."]
    return "\n".join(lines)


def row(result):
    outcome = f"FAILED: {result.failure}" if result.failure else "passed"
    if result.output.startswith("SKIPPED") and not result.failure:
        outcome = "skipped"
    return f"| {result.check.title} | {outcome} | {result.path} | {result.seconds:.0f} s |"


def details(result):
    if result.failure:
        lines = [line for line in result.output.splitlines() if " PASSED " not in line]
        text = "\n".join(["````", "\n".join(lines)[-OUTPUT_CHARACTERS:], "````"])
    else:
        text = result.output.strip()
        text = text if result.check.has_figures else text.rpartition("\n")[2].strip("= ")
    return f"## {result.check.title}\n\n{text}" if text else ""


def report(head, results, planned):
    table = ["| Check | Result | Path that ran | Time |", "|---|---|---|---|", *map(row, results)]
    failed = sum(bool(result.failure) for result in results)
    total = f"{len(results)} of {planned} checks have run, and {failed} failed."
    parts = [head, total, "\n".join(table), *map(details, results)]
    return "\n\n".join(filter(None, parts)) + "\n"


def main(folder, checks=CHECKS, total_seconds=TOTAL_SECONDS):
    if not (REHEARSING or torch.cuda.is_available()):
        sys.exit(
            f"torch {torch.__version__} finds no CUDA card. Run this on a host with a card and "
            "torch for CUDA, or rehearse it on the CPU with `make gpu REHEARSAL=1`."
        )
    path, head, results = Path(folder, "report.md"), heading(), []
    path.parent.mkdir(parents=True, exist_ok=True)
    print(head, end="\n\n", flush=True)
    for result in run_all(checks, total_seconds):
        results.append(result)
        path.write_text(report(head, results, len(checks)))  # each time, in case the run is killed
        print(row(result), details(result) if result.failure else "", flush=True)
    print(f"The report is {path}.")
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
