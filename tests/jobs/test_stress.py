"""Random ops and random kills. `make stress` sets the variables for a long run."""

import os
import re
import sys

import pytest

from harness.programs import launcher

OPS, KILLS = int(os.environ.get("STRESS_OPS", 6000)), int(os.environ.get("STRESS_KILLS", 3))
RANKS = int(os.environ.get("STRESS_RANKS", 17))  # from 17 on, the buffers are smaller
STRESS = [sys.executable, "-m", "harness.stress"]


@pytest.mark.parametrize("size", [2, 4])
def test_random_ops(programs, size):
    arguments = map(str, ["shuffled", size, OPS // 2])
    ran = programs.run([*launcher(programs.engine, size), *STRESS, *arguments])
    assert ran.stdout.count("has checked") == size


@pytest.mark.parametrize("size", [3, 4])
def test_random_programs_act_as_if_every_op_blocked(programs, size):
    arguments = map(str, ["ordered", size, OPS // 5])
    ran = programs.run([*launcher(programs.engine, size), *STRESS, *arguments])
    assert ran.stdout.count("has checked") == size


@pytest.mark.engines("shm")
def test_many_ranks_on_one_host(programs):
    ran = programs.run([*launcher("shm", RANKS), sys.executable, "-m", "harness.every_collective"])
    assert ran.stdout.count("right") == RANKS


@pytest.mark.engines("shm", "gloo")
@pytest.mark.parametrize("seed", range(KILLS))
def test_random_kills(programs, seed):
    size = 2 + seed % 3
    victim = seed // 3 % size
    arguments = map(str, ["ordered" if seed % 2 else "shuffled", seed, sys.maxsize, victim])
    ran = programs.run([*launcher(programs.engine, size), *STRESS, *arguments], status=137)
    told = re.findall(r"told after ([\d.]+) s: (.*)", ran.stdout)
    assert len(told) == size - 1 and "AssertionError" not in ran.stderr, ran.stderr
    assert all(float(delay) < 1 for delay, _ in told), told
    # On a network a survivor whose transfer is cut leaves too, and its other ops then say why.
    assert any(re.search(f"rank {victim}(, which)? has died", text) for _, text in told), told
