"""Signals reach the ranks, which get the time and the collectives that they need to save."""

import signal
import time

import psutil
import pytest

from harness.preemption import SAVER, assert_saved, await_training, signal_all
from harness.programs import HVDRUN, eventually, is_alive

# The shell has no handler, and so dies while the program that it runs is saving.
IN_A_SCRIPT = ["sh", "-c", '"$@"; touch went-on', "sh"]
STUBBORN = "trap '' TERM INT; touch $$.pid; sleep 100"


def start(programs, size, *words, before=(), **variables):
    command = [*before, *HVDRUN, "-np", str(size), *words, *programs.script(SAVER)]
    job = programs.start(command, **variables)
    return job, await_training(programs, job, size)


def await_signal(programs, ranks, number):
    eventually(lambda: all((programs.folder / f"{pid}.{number.name}").exists() for pid in ranks))


def test_user_signals_are_only_passed_on_and_ignored_ones_stay_ignored(programs):
    job, ranks = start(programs, 2, *IN_A_SCRIPT, before=["nohup"])
    signal_all([job, *map(psutil.Process, ranks)], signal.SIGHUP)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        job.send_signal(number)
        await_signal(programs, ranks, number)
    assert job.poll() is None and not list(programs.folder.glob("*.saved"))
    job.terminate()
    programs.finish(job, 143)
    assert_saved(programs, 2)
    assert not [*programs.folder.glob("*.SIGHUP"), *programs.folder.glob("went-on")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=str)
def test_a_second_signal_within_a_second_changes_nothing(programs, number):
    job, ranks = start(programs, 2)
    signal_all([job, job], number)
    await_signal(programs, ranks, number)
    assert "the ranks have 30 s to end" in programs.finish(job, 128 + number).stderr
    assert_saved(programs, 2)


def test_a_long_save_when_every_process_is_signalled_and_hvdrun_last(programs):
    job, _ = start(programs, 2, *IN_A_SCRIPT, SAVING_SECONDS="3.2")
    signal_all(psutil.Process(job.pid).children(recursive=True), signal.SIGTERM)
    time.sleep(0.1)
    job.terminate()
    programs.finish(job, 143)
    assert_saved(programs, 2, loaders_status=-signal.SIGTERM)


def test_a_later_signal_ends_the_job_at_once(programs):
    job = programs.start([*HVDRUN, "-np", "2", "--grace-period", "1000", "sh", "-c", STUBBORN])
    ranks = programs.pids(2)
    job.terminate()
    assert b"the ranks have 1000 s" in job.stderr.readline()
    time.sleep(1.05)
    assert all(map(is_alive, ranks))
    job.send_signal(signal.SIGINT)
    assert "killing the ranks" in programs.finish(job, 143).stderr
    eventually(lambda: not any(map(is_alive, ranks)), seconds=5)


def test_an_elastic_job_saves_without_replacing_a_worker(programs):
    flags = ["--min-np", "2", "--blacklist-cooldown-range", "0", "0"]
    job, _ = start(programs, 3, *flags, "--verbose", FAILING="0")
    job.terminate()
    assert "starting rank 3" not in programs.finish(job, 143).stderr
    assert_saved(programs, 2)


def test_an_elastic_job_that_is_too_small_to_save_does_not_wait(programs):
    job, _ = start(programs, 2, "--min-np", "2", "--grace-period", "1000", FAILING="1")
    job.terminate()
    assert "fewer than --min-np 2, and the job is ending" in programs.finish(job, 143).stderr


def test_a_function_saves_before_the_signal_ends_its_caller(programs):
    caller = programs.start([*programs.script(SAVER), "as a function"])
    ranks = await_training(programs, caller, 2)
    caller.send_signal(signal.SIGUSR1)
    await_signal(programs, ranks, signal.SIGUSR1)
    caller.terminate()
    programs.finish(caller, -signal.SIGTERM)
    assert_saved(programs, 2)


def test_ranks_save_while_nobody_reads_their_output(programs):
    job, _ = start(programs, 2, "--grace-period", "1000", CHATTER="3000000")
    time.sleep(0.3)
    job.terminate()
    assert job.wait(60) == 143
    assert_saved(programs, 2)


def test_a_stopped_agent_is_reported_and_the_job_goes_on(job):
    ran = job(
        1,
        """
        import signal, threading
        os.kill(os.getppid(), signal.SIGSTOP)
        threading.Timer(1, os.kill, [os.getppid(), signal.SIGCONT]).start()
        hvd.init()
        """,
        HOROVOD_STALL_CHECK_TIME_SECONDS="0.2",
    )
    assert "stalled for 0.2 s: waiting for hvdrun's agent" in ran.stderr
