"""How hvdrun runs a job whose members change."""

import re

import pytest

from harness.elastic import COUNTER, steps_logged
from harness.programs import HVDRUN, eventually


def elastic(programs, flags, **options):
    return programs.run([*HVDRUN, *flags.split(), *programs.script(COUNTER)], **options)


def test_the_rest_go_on_from_the_last_commit(programs):
    ran = elastic(programs, "-np 4 --min-np 2", DEATHS="0@5 2@9")
    sizes, pause = steps_logged(programs.folder)
    assert sizes == [4] * 5 + [3] * 4 + [2] * 11 and pause < 5
    assert "worker 0 on localhost is lost" in ran.stderr
    assert sorted(re.findall(r"resets: \d", ran.stdout)) == ["resets: 2"] * 2


def test_a_worker_lost_before_init(programs):
    elastic(programs, "-np 3 --min-np 2", DEATHS="0@start")
    assert steps_logged(programs.folder)[0] == [2] * 20


def test_a_slot_is_tried_again_after_its_cooldown(programs):
    elastic(programs, "-np 2 --min-np 2 --blacklist-cooldown-range 0.2 1", DEATHS="0@3 1@6")
    assert steps_logged(programs.folder)[0] == [2] * 20


def test_discovery_adds_and_removes_workers(programs):
    def offer(text, size):
        (programs.folder / "draft").write_bytes(text)
        (programs.folder / "draft").replace(programs.folder / "hosts")
        eventually(lambda: steps_logged(programs.folder)[0][-1:] == [size])

    (programs.folder / "hosts").write_text("")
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
        ("--min-np 2 --elastic-timeout 0.5", "1@2", "fewer than --min-np 2, after 0.5 s"),
        ("--min-np 1 --reset-limit 0", "1@2", "past --reset-limit 0"),
        ("--min-np 1", "0@2 1@4", "rank 0 failed first: it was ended by signal 9"),
        ("--min-np 1", "0@unsynced", "every worker that held the training state is lost"),
        ("--min-np 1", "0@start 1@start", "ended before the job could start"),
        ("--host-discovery-script false", "", "--host-discovery-script failed"),
        ("--host-discovery-script true --elastic-timeout 0.3", "", "0 slots, and the job needs 2"),
        ("--min-np 3", "", "must lie between"),
    ],
)
def test_a_job_that_cannot_go_on_says_why(programs, flags, deaths, message):
    assert message in elastic(programs, f"-np 2 {flags}", status=None, DEATHS=deaths).stderr


def test_a_mistake_in_the_program_is_not_retried_for_ever(programs):
    ran = elastic(programs, "-np 2 --min-np 1", status=1, MISMATCH="1")
    assert ran.stderr.count("going on with 2 ranks") == 3 and "shape" in ran.stderr


def test_elastic_run_in_a_fixed_job(programs):
    elastic(programs, "-np 2")
    assert steps_logged(programs.folder)[0] == [2] * 20
    assert "needs rank 1" in elastic(programs, "-np 2", status=137, DEATHS="1@2").stderr
