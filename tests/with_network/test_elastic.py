"""An elastic job over Gloo."""

from harness.elastic import COUNTER, steps_logged
from harness.programs import launcher


def test_losing_rank_0_and_then_a_whole_host(programs, network):
    command = [*launcher("gloo", "2+1", network), "--min-np", "1", *programs.script(COUNTER)]
    programs.run(command, DEATHS="0@5 1@10")
    sizes, pause = steps_logged(programs.folder)
    assert sizes == [3] * 5 + [2] * 5 + [1] * 10 and pause < 5


def test_a_host_that_cannot_be_reached_is_left_out(programs, network):
    flags = ["-H", "beta:1,gamma:2", "--min-np", "1"]
    ran = programs.run([*launcher("auto", "2+1", network), *flags, *programs.script(COUNTER)])
    assert "cannot start ranks on gamma" in ran.stderr
    assert steps_logged(programs.folder)[0] == [1] * 20
