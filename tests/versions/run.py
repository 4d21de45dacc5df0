"""Runs hvdbind on two ranks with each version of each framework, and prints a table of them."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environments import HOME, ROOT
from matrix import ROWS
from outcomes import Outcome

JOBS_AT_ONCE = 2
TIME_LIMIT = int(os.environ.get("TEST_TIME_LIMIT", "600"))
LEAST_ACCURACY = 90
FAILED = "FAILED"

_building = threading.Lock()  # rows share environments


class Failure(Exception):
    pass


def chosen_rows(names):
    """A name takes each row that starts with it, so "torch-2.1" does not take torch-2.10."""
    chosen = []
    for name in names:
        if not (rows := [row for row in ROWS if f"{row.name}-".startswith(f"{name}-")]):
            sys.exit(f"There is no row {name}, only {', '.join(row.name for row in ROWS)}.")
        chosen += [row for row in rows if row not in chosen]
    return chosen or ROWS


def unpacked_wheel():
    if not (wheel := next((ROOT / ".envs" / "wheel").glob("*.whl"), None)):
        sys.exit("There is no wheel to test. Run: make wheel")
    shutil.rmtree(folder := HOME / "wheel", ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def hvdrun(row, package, folder, *arguments):
    """Returns what the ranks have printed."""
    with _building:
        python = row.environment.build()
        paths = [package, row.layer.build(python)] if row.layer else [package]
    paths.append(ROOT / "tests")
    variables = {**os.environ, **dict(row.variables), "PYTHONPATH": ":".join(map(str, paths))}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or every import would compile a framework
    launcher = [python, "-m", "hvdbind.runner", "-np", "2", "--start-timeout", str(TIME_LIMIT)]
    limit = ["timeout", "--foreground", "--verbose", "--kill-after=30", str(TIME_LIMIT)]
    job = subprocess.run(
        [*limit, *launcher, python, *arguments],
        cwd=folder, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    if job.returncode:
        raise Failure(job.stdout)
    return job.stdout


def run_checks(row, package, folder):
    unknown = ["unknown"] if row.as_unknown else []
    hvdrun(
        row, package, folder, Path(__file__).resolve().with_name("rank.py"), row.program, *unknown
    )
    first, second = (
        Outcome(*json.loads((folder / f"outcome-{rank}.json").read_text())) for rank in range(2)
    )
    if first != second or first.compiled != row.compiled:
        raise Failure(f"Expected {row.compiled!r}, but the ranks report {first} and {second}.")
    return first


def run_example(row, package, folder):
    output = hvdrun(row, package, folder, ROOT / "examples" / row.program)
    accuracy = re.search(r"test accuracy: ([\d.]+)%", output)
    if not (accuracy and float(accuracy[1]) >= LEAST_ACCURACY and "identical: True" in output):
        raise Failure(output)
    return Outcome(f"{row.program} on {row.environment.name}", accuracy[0])


def run(row, package):
    check = run_example if row.program.endswith(".py") else run_checks
    try:
        with tempfile.TemporaryDirectory() as folder:
            outcome = check(row, package, Path(folder))
    except (Failure, subprocess.CalledProcessError) as error:
        print(f"{row.name} has failed:\n{error}", flush=True)
        return Outcome("", FAILED)
    print(f"{row.name}: {outcome.versions}: {outcome.compiled}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as torch, keras-3.0 or tensorflow-2.18")
    parser.add_argument("--package", type=Path, help="a folder with hvdbind, in place of the wheel")
    options = parser.parse_args()
    rows = chosen_rows(options.names)
    package = options.package.resolve() if options.package else unpacked_wheel()
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        outcomes = list(pool.map(lambda row: run(row, package), rows))

    print("\n| Row | Versions | Outcome | Message |\n|---|---|---|---|")
    for row, outcome in zip(rows, outcomes):
        print("|", " | ".join([row.name, *outcome]), "|")
    return any(outcome.compiled == FAILED for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
