"""An elastic job in which workers die and arrive at random, also in the middle of a reset."""

import os
import random
import re
import time
from contextlib import suppress

import psutil
import pytest

from harness.programs import HVDRUN, eventually
from hvdbind.control.daemon import COORDINATOR_MODULE as COORDINATOR
from hvdbind.control.relay import __name__ as RELAY

EVENTS = int(os.environ.get("STRESS_RESETS", 8))
SEED = int(os.environ.get("STRESS_SEED", 0))
EVENTS_PER_JOB = 25
SAMPLES, WIDTH, MODULUS = 7, 20_000, 1_000_003
KEEPER = 1  # the one worker that never dies, so that somebody holds the state

# The ranks share each step's samples, so the weights do not depend on how many there are.
PROGRAM = f"""
    import os, pathlib, random, time, numpy as np, hvdbind.numpy as hvd
    from hvdbind.common import elastic

    worker = int(os.environ["HVDBIND_WORKER"])
    chance = random.Random(f"{{os.environ['SEED']}} {{worker}}")
    pathlib.Path(f"{{os.getpid()}}.worker").write_text(str(worker))

    def maybe_die():
        mortal = worker != {KEEPER} and state.step and not os.path.exists("done")
        if mortal and chance.random() < 0.1:
            os.kill(os.getpid(), 9)

    @elastic.run
    def train(state):
        maybe_die()
        while not hvd.broadcast_object(os.path.exists("done")):
            samples = range(hvd.rank(), {SAMPLES}, hvd.size())
            own = sum(state.weights * sample + state.step for sample in samples)
            state.weights += hvd.allreduce(own, op=hvd.Sum)
            state.weights %= {MODULUS}
            if pair.process_set_id and pair.included():
                assert hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum, process_set=pair) == 3
            state.step += 1
            if state.step % 3 == 0:
                state.commit()
                if hvd.rank() == 0:
                    pathlib.Path("progress").touch()
            time.sleep(0.003)

    pair = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[pair])
    weights = np.arange({WIDTH}) + worker * (hvd.rank() > 0)
    state = elastic.ObjectState(hvd.broadcast_object, hvd.rank, weights=weights, step=0)
    state.register_reset_callbacks([maybe_die])
    train(state)
    print("result", state.step, state.weights[1], state.weights[-1])
    """


def weight_in_one_process(weight, steps):
    for step in range(steps):
        weight = (weight + sum(weight * sample + step for sample in range(SAMPLES))) % MODULUS
    return weight


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


@pytest.mark.engines("shm", "gloo")
@pytest.mark.parametrize("seed", range(SEED, SEED + -(-EVENTS // EVENTS_PER_JOB)))
def test_random_deaths_and_arrivals(programs, seed):
    folder, chance = programs.folder, random.Random(seed)

    def offer(slots):
        (folder / "draft").write_text(f"localhost:{slots}")
        (folder / "draft").replace(folder / "hosts")

    def await_a_commit():
        (folder / "progress").unlink(missing_ok=True)
        eventually(lambda: (folder / "progress").exists() or job.poll() is not None, seconds=100)
        assert job.poll() is None, job.stderr.read().decode()

    def kill_one():
        """A worker, the coordinator or a relay."""
        workers = {int(path.stem): path.read_text() for path in folder.glob("*.worker")}
        with suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(
                [
                    process
                    for process in psutil.Process(job.pid).children(recursive=True)
                    if workers.get(process.pid, "") not in ("", str(KEEPER))
                    or (programs.engine == "gloo" and {COORDINATOR, RELAY} & {*command_of(process)})
                ]
            ).kill()

    offer(3)
    flags = ["-np", "3", "--min-np", "2", "--host-discovery-script", "cat hosts"]
    flags += ["--blacklist-cooldown-range", "0", "0", "--engine", programs.engine]
    few_files = ["prlimit", "--nofile=64"]
    job = programs.start([*few_files, *HVDRUN, *flags, *programs.script(PROGRAM)], SEED=str(seed))
    await_a_commit()
    for _ in range(min(EVENTS, EVENTS_PER_JOB)):
        offer(chance.randint(2, 5))
        kill_one()
        if chance.random() < 0.5:
            await_a_commit()
        else:  # the next death comes during this reset
            time.sleep(chance.uniform(0, 0.2))
    await_a_commit()
    (folder / "done").touch()
    ran = programs.finish(job)
    results = re.findall(r"result (\d+) (\d+) (\d+)", ran.stdout)
    assert len(results) >= 2 and "is lost" in ran.stderr and "Traceback" not in ran.stderr
    steps = int(results[0][0])
    expected = steps, weight_in_one_process(1, steps), weight_in_one_process(WIDTH - 1, steps)
    assert {tuple(map(int, result)) for result in results} == {expected}
