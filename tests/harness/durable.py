"""For tests of durable state: a program whose weights tell of any step that is lost or repeated."""

import os
import signal

import numpy as np

from harness.programs import START, launcher

PROGRAM = (
    START
    + """
import signal
from harness.durable import end_if_due
exec(os.environ.get("BEFORE", ""))
hvd.init()
weights = np.zeros(int(os.environ.get("LENGTH", 4)), np.int64)
state = hvd.elastic.NumPyState(weights=weights, step=0, own=[hvd.rank()])
if "LOCAL" in os.environ:
    state.mark_local("own")
state.register_reset_callbacks([lambda: print("reset to", hvd.size())])

@hvd.elastic.run
def train(state):
    print("from step", state.step, flush=True)
    open(f"{os.getpid()}.pid", "w").close()
    while state.step < int(os.environ.get("STEPS", 12)):
        samples = range(6 * state.step, 6 * state.step + 6)[hvd.rank() :: hvd.size()]
        total = hvd.allreduce(np.array(sum(samples)), op=hvd.Sum)
        state.weights = (31 * state.weights + total) % 65537
        state.own.append(hvd.rank())
        state.step += 1
        time.sleep(float(os.environ.get("PAUSE", 0)))
        exec(os.environ.get("EACH", ""))
        end_if_due(state.step)
        state.commit()

train(state)
print("weights", *np.unique(state.weights), "own", *set(state.own), "of", len(state.own))
"""
)


def undisturbed(steps=12):
    weight = 0
    for step in range(steps):
        weight = (31 * weight + int(np.arange(6 * step, 6 * step + 6).sum())) % 65537
    return f"weights {weight} "


def end_if_due(step):
    """TERM_AT is the step before whose commit the ranks get SIGTERM, or only rank TERM_RANK."""
    rank = os.environ.get("HOROVOD_RANK")
    if os.environ.get("TERM_AT") == str(step) and os.environ.get("TERM_RANK", rank) == rank:
        signal.raise_signal(signal.SIGTERM)


def command(programs, size, *flags, source=PROGRAM, name="program.py"):
    start, program = launcher(programs.engine, size), programs.script(source, name)
    if programs.engine == "horovod":  # whose launchers lack the flag
        return ["env", "HVDBIND_STATE_DIR=state", *start, *program]
    return [*start, "--state-dir", "state", *flags, *program]


def commits(folder):
    return sorted(path.name for path in folder.glob("commit-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt_and_resume(programs, source, sizes, **variables):
    """Returns what the second job prints. The first ends at its step 3."""
    programs.run(command(programs, sizes[0], source=source), 143, TERM_AT="3", **variables)
    resumed = programs.run(command(programs, sizes[1], source=source), **variables)
    assert "resuming from" in resumed.stderr
    return resumed.stdout
