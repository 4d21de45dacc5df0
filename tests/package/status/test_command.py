"""`hvdrun --status`, on one host."""

import json
import os
import re
import signal
import socket

import psutil
import pytest

from harness.programs import HVDRUN, START, eventually, launcher, require
from harness.status import STUCK, await_stuck, says, states, status_once
from hvdbind.status.command import Job, describe
from hvdbind.status.history import Activity
from hvdbind.status.stacks import Frame, Stack
from hvdbind.status.survey import RankStatus, Wait

pytestmark = pytest.mark.engines("shm")

HOST = socket.gethostname()


def start_stuck(programs, how, size=3, name="program.py", **variables):
    command = [*launcher("shm", size), *programs.script(STUCK, name)]
    return programs.start(command, HOW=how, **variables), await_stuck(programs, size)


@pytest.mark.parametrize("how", ["python", "gil", "native", "stopped"])
def test_the_verdict_locates_the_rank_that_the_others_wait_for(programs, how):
    job, pids = start_stuck(programs, how)
    place = {"python": "in `wait_for_go`", "stopped": "stopped"}.get(how, "in `load_batch`")
    wanted = "ranks 0-1 have waited", f"s in allreduce 'loss' for rank 2, which is {place}"
    answer = status_once(programs, pids[0], says(*wanted))
    assert answer["verdict"].endswith(f"on host {HOST}, pid {pids[2]}.")
    assert states(answer) == ["waiting", "waiting", "stopped" if how == "stopped" else "computing"]
    assert [rank["pid"] for rank in answer["ranks"]] == pids
    last_ops = [rank["last_ops"][-1] for rank in answer["ranks"]]
    assert last_ops == ["allreduce 'loss'"] * 2 + ["allreduce 'first'"]
    if how == "gil":
        line = STUCK.splitlines().index("        ctypes.PyDLL(None).system(until_go)") + 1
        assert f"(program.py:{line})" in answer["verdict"]
    assert not any(psutil.Process(pid).net_connections("inet") for pid in pids)
    (programs.folder / "go").touch()
    os.kill(pids[2], signal.SIGCONT)
    assert programs.finish(job).stderr == ""


def test_the_table_and_the_stacks_group_ranks_and_keep_names_as_text(programs):
    name, script = "a\x1b[2J\nb", "é \x1b[31m.py"
    job, pids = start_stuck(programs, "python", name=script, NAME=name)
    answer = status_once(programs, pids[1], says("have waited", "`wait_for_go`"))
    main, *_ = answer["ranks"][2]["stacks"]
    assert main["frames"][-1]["file"] == str(programs.folder / script)
    assert [frame["function"] for frame in main["frames"]][-2:] == ["load_batch", "wait_for_go"]

    def shown():
        return programs.run([*HVDRUN, "--status", "--stacks", answer["id"][:7]]).stdout

    eventually(lambda: re.search(r"(?m)^MainThread on ranks 0-1:$", shown()), 60)
    text = shown()
    assert "\x1b" not in text and r"'a\x1b[2J\nb'" in text and r"(é \x1b[31m.py:" in text
    assert re.search(rf"(?m)^2 +{re.escape(HOST)} +{pids[2]} +computing +- ", text)
    assert "\nprefetch on rank" in text
    (programs.folder / "go").touch()
    programs.finish(job)


def test_ranks_in_init_wait_for_one_that_has_not_called_it(programs):
    source = """
open(f"{os.getpid()}.{'late' if os.environ['HOROVOD_RANK'] == '1' else 'pid'}", "w").close()
while os.environ["HOROVOD_RANK"] == "1" and not os.path.exists("go"):
    time.sleep(0.02)
hvd.init()
"""
    job = programs.start([*launcher("shm", 3), *programs.script(START + source)])
    pids = programs.pids(2)
    eventually(lambda: programs.start([*HVDRUN, "--status", str(pids[0])]).wait() == 0)
    wanted = "ranks 0, 2 have waited", "s in init() for rank 1, which has not called init()"
    assert states(status_once(programs, pids[0], says(*wanted))) == [
        "starting", "absent", "starting",
    ]  # fmt: skip
    (programs.folder / "go").touch()
    programs.finish(job)


def test_a_joined_and_a_dead_rank_and_several_jobs(programs):
    source = """
hvd.init()
hvd.allreduce(np.ones(1), name="all")
if hvd.rank() == 0:
    open(f"{os.getpid()}.pid", "w").close()
if hvd.rank() == int(os.environ["QUITTER"]):
    os._exit(0)
if hvd.rank() == int(os.environ["JOINER"]):
    hvd.join()
time.sleep(200)
"""
    command = [*launcher("shm", 3), *programs.script(START + source)]
    programs.start(command, QUITTER="2", JOINER="9")
    (first,) = programs.pids(1)
    programs.start(command, QUITTER="9", JOINER="0")
    (second,) = set(programs.pids(2)) - {first}
    dead = status_once(programs, first, says("rank 2 is dead on host"))
    assert states(dead) == ["computing", "computing", "dead"]
    assert dead["ranks"][2]["last_ops"][-1] == "allreduce 'all'"
    joined = status_once(programs, second, says("rank 0 has waited", "in join for ranks 1-2"))
    assert states(joined) == ["joined", "computing", "computing"]

    listed = json.loads(programs.run([*HVDRUN, "--status", "--json"]).stdout)["jobs"]
    assert {(dead["id"], 3), (joined["id"], 3)} <= {(job["id"], job["size"]) for job in listed}
    assert re.search(rf"(?m)^{dead['id']} +3 ", programs.run([*HVDRUN, "--status"]).stdout)


def test_another_user_gets_no_answer(programs):
    require(os.geteuid() and "changing the user needs root, so run the tests as root")
    job, pids = start_stuck(programs, "python", size=2)
    source = f"""
        import os, pytest
        from hvdbind.status.command import show
        assert "rank" in show("{pids[0]}", False, False)
        os.setgid(65534), os.setuid(65534)
        with pytest.raises(ValueError, match="you have no job"):
            show("{pids[0]}", True, False)
        with pytest.raises(PermissionError):
            os.listdir("/proc/{pids[0]}/fd")
        """
    programs.python(source)
    (programs.folder / "go").touch()
    programs.finish(job)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--status", "no such"], 1, "you have no job 'no such' on this host"),
        (["--status", "-np", "2", "python"], 2, "--status starts no job"),
        (["--stacks"], 2, "--stacks and --json go with --status"),
    ],
)
def test_bad_arguments(programs, arguments, status, message):
    assert message in programs.run([*HVDRUN, *arguments], status).stderr


def test_a_job_runs_without_a_board(job):
    source = """
        def refuse(*_): raise PermissionError
        hvdbind.status.posting.take_slot = refuse
        hvd.init()
        assert hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum) == 3
        assert hvdbind.status.posting.own is None
        """
    job(2, source)


def test_1000_ranks_fit_on_a_screen():
    def rank(number):
        is_late = number == 617
        ops = [f"allreduce '{name}'" for name in ("a", "b", "loss")[: 3 - is_late]]
        share = 0.0 if is_late else 0.9 + number % 10 / 100
        frame = Frame("/home/me/data.py", 88, "load_batch") if is_late else Frame("t.py", 9, "main")
        return RankStatus(
            number, "computing" if is_late else "waiting", f"host{number // 8}", 4094 + number,
            activity=Activity(not is_late, False, False, 94, 0.0, share, ops, None),
            waits=[] if is_late else [Wait("allreduce 'loss'", [617], 94.2)],
            stacks=[Stack("MainThread", [frame])],
        )  # fmt: skip

    text = describe(Job("1a2b", 1000, [1], 500, "t.py"), list(map(rank, range(1000))), True)
    assert text.startswith(
        "Ranks 0-616, 618-999 have waited 94 s in allreduce 'loss' for rank 617, which is in "
        "`load_batch` (data.py:88) on host host77, pid 4711.\n"
    )
    assert len(text.splitlines()) < 15 and "0-616, 618-999  host0 +124" in text
