"""How hvdrun runs a job whose members change."""

import re
import signal

import pytest

from harness.elastic import COUNTER, steps_logged
from harness.programs import HVDRUN, eventually, is_alive


def elastic(programs, flags, **options):
    return programs.run([*HVDRUN, *flags.split(), *programs.script(COUNTER)], **options)


def test_the_rest_go_on_from_the_last_commit(programs):
    """One worker is lost before init(), then rank 0, then one in the reset callback after that."""
    ran = elastic(programs, "-np 5 --min-np 2", DEATHS="0@start 1@5 3@reset")
    sizes, pause = steps_logged(programs.folder)
    assert sizes == [4] * 5 + [2] * 15 and pause < 5
    assert "worker 1 on localhost is lost" in ran.stderr
    assert sorted(re.findall(r"resets: \d", ran.stdout)) == ["resets: 2"] * 2


def test_slots_are_tried_again_however_many_die_between_two_commits(programs):
    flags = "-np 2 --min-np 2 --blacklist-cooldown-range 0.02 0.1"
    elastic(programs, flags, DEATHS="1@3 2@3 3@3 4@3 0@6")
    assert steps_logged(programs.folder)[0] == [2] * 20


def test_workers_that_can_never_connect_give_up(programs):
    source = """
        import hvdbind.numpy as hvd
        from hvdbind import engines

        def fail(*_):
            raise hvd.HorovodInternalError("no route")

        engines.start = fail
        hvd.init()
        """
    ran = programs.run([*HVDRUN, "-np", "2", "--min-np", "2", *programs.script(source)], status=1)
    assert ran.stderr.count("<stderr>:hvdbind: trying again, after: no route") == 4


def test_lost_workers_leave_no_descriptors_open(programs):
    """Each has a child that has left its process group and keeps its pipes."""
    script = "[ $HVDBIND_WORKER = 40 ] && touch done; setsid sleep 100 & exit 1"
    flags = ["-np", "4", "--min-np", "4", "--blacklist-cooldown-range", "0", "0"]
    job = programs.start(["prlimit", "--nofile=32", *HVDRUN, *flags, "sh", "-c", script])
    eventually(lambda: (programs.folder / "done").exists() or job.poll() is not None)
    job.terminate()
    assert "Too many open files" not in programs.finish(job, 143).stderr


@pytest.mark.parametrize("ending", ["timeout", "SIGTERM", "SIGKILL"])
def test_a_discovery_script_that_hangs_leaves_nothing_behind(programs, ending):
    flags = ["--host-discovery-script", "sleep 100 & touch $!.pid $$.pid; wait"]
    flags += ["--start-timeout", "0.5"] * (ending == "timeout")
    job = programs.start([*HVDRUN, "-np", "1", *flags, "true"])
    pids = programs.pids(2)
    if ending != "timeout":
        job.send_signal(signal.Signals[ending])
    ran = programs.finish(job, {"timeout": 1, "SIGTERM": 143, "SIGKILL": -9}[ending])
    assert ("did not end in 0.5 s" in ran.stderr) == (ending == "timeout")
    eventually(lambda: not any(map(is_alive, pids)), seconds=5)


def test_discovery_adds_and_removes_workers(programs):
    def offer(text, size):
        (programs.folder / "draft").write_bytes(text)
        (programs.folder / "draft").replace(programs.folder / "hosts")
        eventually(lambda: steps_logged(programs.folder)[0][-1:] == [size])

    (programs.folder / "hosts").write_bytes(b"localhost:1\r\n")
    flags = ["-np", "1", "--max-np", "3", "--slots-per-host", "9", "--host-discovery-script"]
    job = programs.start([*HVDRUN, *flags, "cat hosts", *programs.script(COUNTER)], UNTIL="done")
    offer(b"localhost:1\r\n", 1)
    offer(b"# more\r\n localhost \r\n", 3)
    offer(b"localhost:2", 2)
    (programs.folder / "done").touch()
    assert "is lost" not in programs.finish(job).stderr


@pytest.mark.parametrize(
    ("flags", "deaths", "message"),
    [
        ("--min-np 2 --elastic-timeout 0.1", "1@2", "fewer than --min-np 2, after 0.1 s"),
        ("--min-np 1 --reset-limit 0", "1@2", "past --reset-limit 0"),
        ("--min-np 1", "0@2 1@4", "rank 0 failed first: it was ended by signal 9"),
        ("--min-np 1", "0@unsynced", "every worker that held the training state is lost"),
        ("--min-np 1", "0@start 1@start", "ended before the job could start"),
        ("--host-discovery-script false", "", "--host-discovery-script failed"),
        ("--host-discovery-script true --elastic-timeout 0.1", "", "0 slots, and the job needs 2"),
        ("--min-np 3", "", "must lie between"),
    ],
)
def test_a_job_that_cannot_go_on_says_why(programs, flags, deaths, message):
    assert message in elastic(programs, f"-np 2 {flags}", status=None, DEATHS=deaths).stderr


def test_a_mistake_in_the_program_is_not_retried_for_ever(programs):
    ran = elastic(programs, "-np 2 --min-np 1", status=1, MISMATCH="1")
    assert ran.stderr.count("going on with 2 ranks") == 3 and "shape" in ran.stderr


def test_replicas_that_differ_are_not_retried(programs):
    program = programs.script(
        """
        import hvdbind.numpy as hvd
        from hvdbind.common import elastic
        from hvdbind.contract.errors import ReplicasDiffer

        @elastic.run
        def train(state):
            raise ReplicasDiffer("as the check would")

        hvd.init()
        train(elastic.ObjectState(hvd.broadcast_object, hvd.rank))
        """
    )
    ran = programs.run([*HVDRUN, "-np", "1", "--min-np", "1", *program], status=1)
    assert "as the check would" in ran.stderr and "last commit" not in ran.stderr


def test_elastic_run_in_a_fixed_job(programs):
    elastic(programs, "-np 2")
    assert steps_logged(programs.folder)[0] == [2] * 20
    assert "needs rank 1" in elastic(programs, "-np 2", status=137, DEATHS="1@2").stderr


SETS = """
    import os, numpy as np, hvdbind.numpy as hvd
    from harness.elastic import die_if_due
    from hvdbind.common import elastic

    pair, far = hvd.ProcessSet([0, 1]), hvd.ProcessSet([0, 3])
    hvd.init(process_sets=[pair, far])
    twin = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[twin, far])

    def add_again():
        assert hvd.add_process_set(pair) is pair and hvd.add_process_set([3, 0]) is far

    @elastic.run
    def train(state):
        while state.step < 6:
            die_if_due(state.step)
            sums = []
            for members, least in [(pair, 3), (twin, 3), (far, 4)]:
                assert (members.process_set_id is not None) == (hvd.size() >= least)
                if members.process_set_id and members.included():
                    own = np.array(10 ** hvd.rank())
                    sums.append(int(hvd.allreduce(own, op=hvd.Sum, process_set=members)))
            hvd.barrier()
            state.seen.append((hvd.size(), sums))
            state.step += 1
            state.commit()

    state = elastic.ObjectState(hvd.broadcast_object, hvd.rank, step=0, seen=[])
    state.register_reset_callbacks([add_again])
    train(state)
    if hvd.rank() == 0:
        print(state.seen[1::2])
    """


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [("--min-np 4 --blacklist-cooldown-range 0 0", [4, 4, 4]), ("--min-np 2", [4, 3, 2])],
    ids=["replaced", "shrinking"],
)
def test_the_sets_of_init_come_back_while_they_fit(programs, flags, sizes):
    command = [*HVDRUN, "-np", "4", *flags.split(), *programs.script(SETS)]
    sums = {4: [11, 11, 1001], 3: [11, 11], 2: []}
    expected = [(size, sums[size]) for size in sizes]
    assert str(expected) in programs.run(command, DEATHS="1@2 3@4").stdout
