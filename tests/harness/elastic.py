"""For elastic tests: scheduled deaths, and a program that only counts its steps."""

import os

COUNTER = """
    import os, time, numpy as np, hvdbind.numpy as hvd
    from harness.elastic import die_if_due
    from hvdbind.common import elastic

    def goes_on(state):
        if until := os.environ.get("UNTIL"):
            time.sleep(0.02)
            return not hvd.broadcast_object(os.path.exists(until))
        return len(state.steps) < 20

    @elastic.run
    def count(state):
        while goes_on(state):
            step = len(state.steps)
            state.steps.append(step)  # a change within an attribute, which must be undone too
            die_if_due(step)
            length = 50_000 + hvd.rank() * ("MISMATCH" in os.environ)
            assert hvd.allreduce(np.full(length, step), op=hvd.Sum)[-1] == step * hvd.size()
            with open("steps", "a") as log:
                log.write(f"{step} {hvd.size()} {time.time()}\\n")
            state.commit()

    die_if_due("start")
    hvd.init()
    die_if_due("unsynced")
    state, resets = elastic.ObjectState(hvd.broadcast_object, hvd.rank, steps=[]), []
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])
    if "@reset" in os.environ.get("DEATHS", ""):
        state.register_reset_callbacks([lambda: die_if_due("reset"), hvd.barrier])
    count(state)
    assert state.steps == list(range(len(state.steps)))
    print("resets:", len(resets))
    """


def die_if_due(moment):
    """DEATHS lists WORKER@MOMENT."""
    names = "HVDBIND_WORKER", "HOROVOD_RANK", "PMI_RANK"
    worker = next(filter(None, map(os.environ.get, names)), None)
    if f"{worker}@{moment}" in os.environ.get("DEATHS", "").split():
        os.kill(os.getpid(), 9)


def steps_logged(folder, each_once=True):
    """The job's size at each step, and the longest pause.

    Each rank logs each step once, unless a loss came between the step's allreduce and its commit.
    """
    lines = (folder / "steps").read_text().splitlines() if (folder / "steps").exists() else []
    entries = [(int(step), int(size), float(when)) for step, size, when in map(str.split, lines)]
    sizes = {step: size for step, size, _ in entries}
    logged = [step for step, _, _ in entries]
    if each_once:
        assert all(logged.count(step) == sizes[step] for step in range(len(sizes) - 1))
    times = [when for _, _, when in entries]
    return list(sizes.values()), max((b - a for a, b in zip(times, times[1:])), default=0)
