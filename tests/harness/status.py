"""For tests of `hvdrun --status`. Other tests' jobs may be running, so each asks for its own."""

import json

from harness.programs import HVDRUN, START, eventually

# The last rank gets stuck in the way that HOW says, until there is a file called go.
STUCK = (
    START
    + """
import ctypes, threading
def wait_for_go():
    while not os.path.exists("go"):
        time.sleep(0.02)
def load_batch(how):
    until_go = b"touch stuck; while [ ! -e go ]; do sleep 0.05; done"
    if how == "gil":
        ctypes.PyDLL(None).system(until_go)
    elif how == "native":
        ctypes.CDLL(None).system(until_go)
    else:
        open("stuck", "w").close()
        os.kill(os.getpid(), 19) if how == "stopped" else wait_for_go()
hvd.init()
threading.Thread(target=wait_for_go, name="prefetch", daemon=True).start()
with open(f"pid-of-{hvd.rank()}", "w") as file:
    file.write(str(os.getpid()))
hvd.allreduce(np.ones(2), name="first")
if hvd.rank() == hvd.size() - 1:
    load_batch(os.environ["HOW"])
total = hvd.allreduce(np.array(hvd.rank() + 1), name=os.environ.get("NAME", "loss"), op=hvd.Sum)
assert total == sum(range(hvd.size() + 1))
"""
)


def await_stuck(programs, size):
    """Returns the ranks' process ids."""
    eventually((programs.folder / "stuck").exists, 100)
    return [int((programs.folder / f"pid-of-{rank}").read_text()) for rank in range(size)]


def status_once(programs, job, holds, on=()):
    """The first answer of which `holds` is true. A busy machine may take a few questions."""
    answers = []

    def ask():
        output = programs.run([*on, *HVDRUN, "--status", str(job), "--json", "--stacks"]).stdout
        answers.append(json.loads(output))
        return holds(answers[-1])

    try:
        eventually(ask, 60)
    except AssertionError as error:
        raise AssertionError(answers[-1:] and answers[-1]["verdict"]) from error
    return answers[-1]


def says(*parts):
    return lambda answer: all(part in answer["verdict"] for part in parts)


def states(answer):
    return [rank["state"] for rank in answer["ranks"]]


def last_message(ran):
    return ran.stderr.rpartition("hvdrun: ")[2]
