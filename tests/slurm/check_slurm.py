"""Jobs under a real Slurm. `make slurm` runs these, and CI does not."""

import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest

from harness.durable import PROGRAM, commits, undisturbed
from harness.preemption import SAVER, assert_saved
from harness.programs import (
    HVDRUN,
    ON_OPEN_MPI,
    ROOT,
    START,
    TIME_LIMIT,
    Programs,
    environment,
    eventually,
    kill_tree,
    require,
)
from harness.slurm import start_slurm
from harness.status import says, status_once

REPORT = """
hvd.init()
summed = hvd.allreduce(np.full(50_000, hvd.rank() + 1), op=hvd.Sum)[-1]
with open(f"{os.getpid()}.rank", "w") as file:
    print(hvd.rank(), hvd.size(), hvd.cross_size(), hvd.engine_name(), summed, file=file)
"""
LIMITS = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "5"}


@pytest.fixture(scope="module")
def slurm(network, tmp_path_factory):
    with Programs(tmp_path_factory.mktemp("slurm"), "shm") as daemons:
        yield start_slurm(daemons, network)


@pytest.fixture
def program(programs):
    return programs.script(START + REPORT)


def reports(programs):
    return sorted(path.read_text().strip() for path in programs.folder.glob("*.rank"))


def one_job(size, engine, hosts=1):
    return [f"{rank} {size} {hosts} {engine} {sum(range(size + 1))}" for rank in range(size)]


def hide_mpi4py(programs):
    (programs.folder / "mpi4py.py").write_text("raise ImportError('not installed')")


def through(mpi):
    """srun's flag, and what makes mpi4py load a library that understands it."""
    require(mpi == "pmix" and not shutil.which("ompi_info") and "install openmpi-bin")
    return [f"--mpi={mpi}", *ON_OPEN_MPI * (mpi == "pmix")]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_one_node_needs_no_mpi4py(programs, slurm, program, mpi):
    hide_mpi4py(programs)
    programs.run([*slurm, "srun", "-N1", "-n2", *through(mpi), *program])
    assert reports(programs) == one_job(2, "shm")


@pytest.mark.parametrize(("mpi", "engine"), [("none", "shm"), ("pmi2", "mpi"), ("pmix", "mpi")])
def test_one_node_starts_mpi_where_srun_offers_it(programs, slurm, program, mpi, engine):
    programs.run([*slurm, "srun", "-N1", "-n2", *through(mpi), *program])
    assert reports(programs) == one_job(2, engine)


@pytest.mark.parametrize("mpi", ["pmi2", "pmix"])
def test_two_nodes(programs, slurm, program, mpi):
    programs.run([*slurm, "srun", "-N2", "-n2", *through(mpi), *program])
    assert reports(programs) == one_job(2, "mpi", hosts=2)


def test_two_steps_at_once_are_two_jobs(programs, slurm, program):
    step = shlex.join(["srun", "--overlap", "--mpi=none", *program])
    programs.run([*slurm, "salloc", "-N1", "-n2", "sh", "-ec", f"{step} & {step}; wait $!"])
    assert reports(programs) == sorted(2 * one_job(2, "shm"))


@pytest.mark.parametrize(
    ("nodes", "mpi", "awaited"),
    [
        ("-N1", "none", "rank 1"),
        ("-N1", "pmi2", "rank 1"),
        ("-N1", "pmix", "rank 1"),
        ("-N2", "pmi2", "a rank on another host"),
    ],
)
def test_a_rank_raises_before_init(programs, slurm, nodes, mpi, awaited):
    program = programs.script(START + "assert hvdbind.topology().rank == 0, 'the cause'" + REPORT)
    ran = programs.run([*slurm, "srun", nodes, "-n2", *through(mpi), *program], None, **LIMITS)
    assert "AssertionError: the cause" in ran.stderr
    assert re.search(rf"hvdbind: init\(\) has waited \d+ s for {awaited}", ran.stderr), ran.stderr
    assert re.search(rf"HorovodInternalError: .* {awaited}.*SHUTDOWN_TIME_SECONDS", ran.stderr)


def test_two_nodes_say_what_they_lack(programs, slurm, program):
    srun = [*slurm, "srun", "-N2", "-n2", "--mpi=pmi2", *program]
    said = programs.run(srun, None, MPI4PY_LIBMPI="libmissing.so").stderr
    assert "takes an MPI library" in said and "pip install mpi4py" not in said
    hide_mpi4py(programs)
    assert "pip install mpi4py" in programs.run(srun, None).stderr


def at_a_terminal(programs, command, typed):
    keyboard, terminal = pty.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = subprocess.Popen(command, cwd=programs.folder, env=environment(), **ends)
    try:
        os.set_blocking(keyboard, False)
        if typed:  # srun drops what was typed before the prompt
            eventually(lambda: re.search(rb">>> |[#$] ", shown(keyboard)), TIME_LIMIT)
            os.write(keyboard, typed.encode())
        assert process.wait(TIME_LIMIT) == 0, shown(keyboard)
    finally:
        kill_tree(process)
        os.close(keyboard)
        os.close(terminal)


def shown(keyboard):
    try:
        return os.read(keyboard, 1 << 16)
    except BlockingIOError:
        return b""


@pytest.mark.parametrize(
    ("command", "typed", "expected"),
    [
        ("python", "exec(open('program.py').read()); exit()\n", one_job(1, "shm")),
        ("bash --norc", "python program.py; exit\n", one_job(1, "shm")),
        ("bash --norc", "srun --overlap python program.py; exit\n", one_job(2, "mpi")),
        ("python program.py", "", one_job(2, "mpi")),
    ],
    ids=["Python's prompt", "a shell", "srun in a shell", "a program"],
)
def test_only_a_prompt_on_a_terminal_is_alone(programs, slurm, program, command, typed, expected):
    srun = [*slurm, "SLURM_MPI_TYPE=pmi2", "srun", "-N1", "-n2", "--pty", *command.split()]
    at_a_terminal(programs, srun, typed)
    assert reports(programs) == expected


def test_srun_inside_hvdrun_is_one_job(programs, slurm, program):
    programs.run([*slurm, *HVDRUN, "-np", "1", "srun", "-N1", "-n4", *program])
    assert reports(programs) == one_job(4, "shm")


def test_hvdrun_inside_srun_is_a_job_for_each_task(programs, slurm, program):
    programs.run([*slurm, "srun", "-N1", "-n2", *HVDRUN, "-np", "1", *program])
    assert reports(programs) == 2 * one_job(1, "shm")


def test_the_ranks_of_the_documented_batch_script_save_at_its_signal(programs, slurm):
    page = (ROOT / "docs" / "launching.md").read_text()
    (programs.folder / "job.sh").write_text(re.search(r"(?s)(#!/bin/bash\n#SBATCH.*?)```", page)[1])
    (programs.folder / "train.py").write_text(textwrap.dedent(SAVER))
    # The command is there only where hvdbind is installed, and not where it runs from a checkout.
    hvdrun = programs.folder / "hvdrun"
    hvdrun.write_text(f'#!/bin/sh\nexec {shlex.join(HVDRUN)} "$@"\n')
    hvdrun.chmod(0o755)
    path = f"PATH={programs.folder}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    job = programs.run([*slurm, path, "sbatch", "--parsable", "job.sh"]).stdout.strip()
    eventually(lambda: len(list(programs.folder.glob("*.pid"))) == 2, TIME_LIMIT)
    # Slurm looks at the clock twice a minute, and then finds that the signal is due.
    programs.run([*slurm, "scontrol", "update", f"JobId={job}", "TimeLimit=2"])
    queue = [*slurm, "squeue", "--noheader", f"--jobs={job}"]
    eventually(lambda: len(list(programs.folder.glob("*.saved"))) == 2, 100)
    eventually(lambda: not programs.run(queue).stdout)
    assert_saved(programs, 2)
    assert "TIME LIMIT" not in (programs.folder / f"slurm-{job}.out").read_text()


def test_a_step_explains_itself_and_resumes_after_scancel(programs, slurm):
    def srun(tasks):
        return [*slurm, "srun", "-N2", f"-n{tasks}", "--mpi=pmi2", *programs.script(PROGRAM)]

    job = programs.start(srun(3), HVDBIND_STATE_DIR="state", STEPS="100000", PAUSE="0.01")
    pid = next(p for p in programs.pids(3) if psutil.Process(p).environ()["SLURM_PROCID"] == "0")
    there = ["nsenter", f"--target={pid}", "-n", "-u", "-m", "--wd=."]
    answer = status_once(programs, pid, says("no rank has waited long"), there)
    assert len({rank["host"] for rank in answer["ranks"]}) == 2
    programs.run([*slurm, "scancel", psutil.Process(pid).environ()["SLURM_JOB_ID"]])
    job.communicate(timeout=TIME_LIMIT)
    step = int(commits(programs.folder / "state")[-1].removeprefix("commit-"))
    resumed = programs.run(srun(2), HVDBIND_STATE_DIR="state", STEPS=str(step + 2)).stdout
    assert step > 1 and resumed.count(f"from step {step}\n") == 2
    assert resumed.count(undisturbed(step + 2)) == 2
