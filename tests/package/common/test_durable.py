"""A job that is ended as a whole goes on from its folder."""

import json
import os
import random
import re
import signal
import time

import psutil
import pytest

from harness.durable import PROGRAM, command, commits, contents, undisturbed
from harness.preemption import signal_all
from harness.programs import START, launcher
from hvdbind.common import state_folder

pytestmark = pytest.mark.engines("shm")

RESTARTS = int(os.environ.get("STRESS_RESTARTS", 4))


@pytest.mark.parametrize("seed", range(RESTARTS))
def test_a_job_that_is_killed_at_any_moment_reaches_the_same_weights(programs, seed):
    """The state is so large that a write is under way for most of the time."""
    chance = random.Random(seed)
    variables = {"LENGTH": "500000", "STEPS": "40", **({"LOCAL": ""} if seed % 2 else {})}
    sizes = [2, 2] if seed % 2 else [chance.randint(1, 3) for _ in range(2)]
    job = programs.start(command(programs, sizes[0], "--state-seconds", "0"), **variables)
    programs.pids(sizes[0])
    family = psutil.Process(job.pid).children(recursive=True)
    time.sleep(chance.uniform(0, 0.25))
    job.kill()
    signal_all(family, signal.SIGKILL)
    resumed = programs.run(command(programs, sizes[1]), **variables)
    assert resumed.stdout.count(undisturbed(40)) == sizes[1]
    assert "checksum" not in resumed.stderr
    assert not list((programs.folder / "state").glob(".*"))


@pytest.mark.parametrize(
    ("handler", "status", "step"),
    [
        ("signal.SIG_DFL", 143, 5),
        ("lambda *_: print('handled')", 143, 5),
        ("lambda *_: (print('handled'), sys.exit(7))", 7, 4),
    ],
    ids=["none", "one that returns", "one that exits"],
)
def test_sigterm_writes_a_commit_and_runs_the_programs_handler(programs, handler, status, step):
    before = f"signal.signal(signal.SIGTERM, {handler})"
    ended = programs.run(command(programs, 3), status, BEFORE=before, TERM_AT="5")
    assert ("handled" in ended.stdout) == ("handled" in handler) and "weights" not in ended.stdout
    assert commits(programs.folder / "state") == ["commit-000000001", f"commit-00000000{step}"]
    resumed = programs.run(command(programs, 2)).stdout
    assert resumed.count(f"from step {step}\n") == resumed.count(undisturbed()) == 2
    assert resumed.count("reset to 2") == 2
    finished = programs.run(command(programs, 2)).stdout
    assert finished.count("from step 12") == 2 and "reset" not in finished


def test_sigterm_for_the_launcher_with_a_handler_that_was_set_late(programs):
    each = "state.step == 1 and signal.signal(signal.SIGTERM, lambda *_: print('handled'))"
    job = programs.start(command(programs, 2), EACH=each, STEPS="100000", PAUSE="0.01")
    while not commits(programs.folder / "state"):
        assert job.poll() is None
        time.sleep(0.02)
    job.terminate()
    ended = programs.finish(job, 143)
    step = int(re.search(r"SIGTERM: commit (\d+) is in", ended.stderr)[1])
    assert ended.stdout.count("handled") == 2
    resumed = programs.run(command(programs, 1), STEPS=str(step + 2)).stdout
    assert f"from step {step}\n" in resumed and undisturbed(step + 2) in resumed


def test_sigterm_for_one_rank_ends_a_fixed_job_but_not_an_elastic_one(programs):
    programs.run(command(programs, 3), 143, TERM_AT="2", TERM_RANK="2")
    elastic = programs.run(command(programs, 3, "--min-np", "2"), TERM_AT="6", TERM_RANK="2").stdout
    assert elastic.count("from step 2\n") == 3 and elastic.count(undisturbed()) == 2


def test_training_goes_on_while_a_write_hangs(programs):
    before = """import threading
done = threading.Event()
os.fsync = lambda _: state.step and done.wait()"""
    each = "state.step == 12 and done.set()"
    ran = programs.run(command(programs, 2, "--state-seconds", "0"), BEFORE=before, EACH=each)
    assert ran.stdout.count(undisturbed()) == 2
    assert commits(programs.folder / "state") == ["commit-000000001", "commit-000000012"]


def test_a_full_disk_costs_a_warning_and_no_state(programs):
    programs.run(command(programs, 2), 143, TERM_AT="3", LENGTH="5000")
    before = contents(programs.folder / "state")
    each = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    full = programs.run(command(programs, 2, "--state-seconds", "0"), EACH=each, LENGTH="5000")
    assert full.stdout.count(undisturbed()) == 2
    assert full.stderr.count("could not be written") == 1 and "File too large" in full.stderr
    assert contents(programs.folder / "state") == before


@pytest.mark.parametrize("name", ["state.pickle", "manifest.json"])
def test_a_damaged_file_falls_back_to_the_commit_before(programs, name):
    def damage(commit):
        file = programs.folder / "state" / f"commit-{commit:09}" / name
        file.write_bytes(file.read_bytes().replace(b"weights", b"wEights"))
        return file

    programs.run(command(programs, 2), 143, TERM_AT="5")
    file = damage(5)
    resumed = programs.run(command(programs, 2), 143, TERM_AT="3")
    assert f"{file} does not match its checksum, so the job goes back" in resumed.stderr
    assert resumed.stdout.count("from step 1\n") == 2
    assert "from step 3\n" in programs.run(command(programs, 1), 143, TERM_AT="4").stdout

    for path in commits(programs.folder / "state"):
        damage(int(path[-9:]))
    before = contents(programs.folder / "state")
    assert "No commit in" in programs.run(command(programs, 2), 1).stderr
    assert contents(programs.folder / "state") == before


def test_a_folder_that_is_not_this_jobs_is_refused_and_left_as_it_is(programs):
    def refused(message, *, size=2, **options):
        before, name = contents(folder), options.pop("name", "program.py")
        assert message in programs.run(command(programs, size, name=name), 1, **options).stderr
        assert contents(folder) == before

    folder = programs.folder / "state"
    waiting = "while state.step == 2 and not os.path.exists('go'): time.sleep(0.02)"
    holder = programs.start(command(programs, 2), EACH=waiting)
    while not commits(folder):
        assert holder.poll() is None
        time.sleep(0.02)
    refused(
        "A running job keeps its state in",
        BEFORE="import hvdbind.common.state_folder as s; s.LOCK_SECONDS = 0",
    )
    (programs.folder / "go").touch()
    programs.finish(holder)

    refused("holds the state of 'train in program.py', and this is 'train in b.py'", name="b.py")
    refused("'weights' is int64[4] there, and int64[5] here", LENGTH="5")
    refused("'own' is a value there, and missing here", LOCAL="")
    for path, mode in [(folder, 0o770), (folder / commits(folder)[-1] / "state.pickle", 0o606)]:
        path.chmod(mode)
        refused(f"Another user can write to {path},")
        path.chmod(0o700)

    (folder / "program").write_text("  train in b.py \r\n\r\n")
    assert "from step 12" in programs.run(command(programs, 1, name="b.py")).stdout
    manifest = folder / commits(folder)[-1] / "manifest.json"
    fields = {**json.loads(manifest.read_text()), "format": 2}
    del fields["sha256"]
    manifest.write_text(json.dumps({**fields, "sha256": state_folder._digest(fields)}))
    refused("has format 2, and this hvdbind reads format 1", name="b.py")


def test_local_state_is_resumed_for_each_rank_and_only_at_its_size(programs):
    programs.run(command(programs, 3), 143, TERM_AT="4", LOCAL="")
    assert "a local part for each of 3 ranks, so it cannot go on with 2" in (
        programs.run(command(programs, 2), 1, LOCAL="").stderr
    )
    (programs.folder / "state" / "commit-000000004.rank-1").rename(programs.folder / "lost")
    resumed = programs.run(command(programs, 3), LOCAL="")
    assert "commit 4 lacks the parts of some ranks" in resumed.stderr
    assert resumed.stdout.count("from step 1\n") == 3
    for rank in range(3):
        assert f"[{rank}]<stdout>:{undisturbed()}own {rank} of 13" in resumed.stdout


DIES = "os.environ['HVDBIND_WORKER'] == '0' and state.step == 6 and os.kill(os.getpid(), 9)"


def test_an_elastic_job_that_replaces_a_worker_takes_local_state_from_disk(programs):
    flags = "--min-np", "2", "--blacklist-cooldown-range", "0", "0"
    ran = programs.run(command(programs, 2, *flags), LOCAL="", EACH=DIES, PAUSE="0.02")
    assert ran.stdout.count("from step 1\n") == 2
    assert sorted(re.findall(rf"{undisturbed()}own (.*) of 13", ran.stdout)) == ["0", "1"]


def test_without_a_folder_local_state_is_rolled_back_but_survives_no_loss(programs):
    elastic = [*launcher("shm", 2), "--min-np", "1", *programs.script(PROGRAM)]
    mismatch = """if state.step == 6 and not hasattr(state, "has_failed"):
    state.has_failed = True
    hvd.allreduce(np.ones(1 + hvd.rank()))"""
    ran = programs.run(elastic, LOCAL="", EACH=mismatch).stdout
    assert ran.count("from step 5\n") == 2
    assert sorted(re.findall(rf"{undisturbed()}own (.*) of 13", ran)) == ["0", "1"]
    failed = programs.run(elastic, None, LOCAL="", EACH=DIES).stderr
    assert "has own local to each of 2 ranks, and the 1 that the job has now" in failed


OWN_STATE = (
    START
    + """
from harness.durable import end_if_due
hvd.init()
weights = np.zeros(3)

class Own(hvd.elastic.State):
    def __init__(self):
        super().__init__(hvd.broadcast_object, hvd.rank)
        self.weights, self.rank, self.epoch, self.step, self.kept = weights, hvd.rank(), 0, 0, {}
        self.spare = np.zeros(3)
        self.save()
    def save(self):
        self.saved_epoch = self.epoch
        self.kept["step"], self.kept["weights"] = self.step, self.weights.copy()
        exec(os.environ.get("ALSO", ""))
    def restore(self):
        self.epoch, self.step, self.weights[:] = self.saved_epoch, *self.kept.values()
    def sync(self):
        hvd.broadcast_(self.weights, 0)

@hvd.elastic.run
def train(state, steps):
    while state.step < steps:
        state.weights += hvd.allreduce(np.array(state.step + 1.0))
        state.step, state.epoch = state.step + 1, 7
        end_if_due(state.step)
        state.commit()

state = Own()
train(state, 2)
train(state, 5)
print(weights[0], state.epoch, state.rank == hvd.rank())
other = hvd.elastic.NumPyState(weights=np.zeros(1), step=0, epoch=0)
train(other, 1)
"""
)


def test_a_state_of_the_programs_own_in_two_calls_and_a_second_state(programs):
    programs.run(command(programs, 2, source=OWN_STATE), 143, TERM_AT="3")
    resumed = programs.run(command(programs, 2, source=OWN_STATE))
    assert "commit-000000003" in resumed.stderr and resumed.stdout.count("15.0 7 True") == 2
    assert commits(programs.folder / "state" / "state-2") == ["commit-000000001"]


def test_a_save_whose_copies_cannot_be_found_is_an_error(programs):
    failed = programs.run(command(programs, 1, source=OWN_STATE), 1, ALSO="self.spare[:] = weights")
    assert "Own.save() overwrites spare in place" in failed.stderr


def test_a_forked_child_still_dies_of_sigterm(programs):
    each = """if state.step == 2:
    import multiprocessing
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[500])).start()
    while child.is_alive():
        child.terminate(), child.join(0.1)
    assert child.exitcode == -15"""
    assert undisturbed() in programs.run(command(programs, 1), EACH=each).stdout


def test_settings_that_would_have_no_effect_say_so(programs):
    idle = programs.run(command(programs, 2, source=START + "hvd.init()"))
    assert idle.stderr.count("HVDBIND_STATE_DIR has had no effect") == 1
    alone = [*launcher("shm", 1), "--state-seconds", "5", "true"]
    assert "--state-seconds needs --state-dir" in programs.run(alone, 2).stderr
    marking = START + "hvd.init(); hvd.elastic.NumPyState(a=1).mark_local('b')"
    assert "no 'b' to mark as local, only a." in programs.python(marking, 1).stderr
