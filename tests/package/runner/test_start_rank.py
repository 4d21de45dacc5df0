"""torchrun's variables, from what other launchers tell a rank."""

import sys

import pytest

from hvdbind.runner import start_rank

SHOW = "echo $RANK $WORLD_SIZE ${GROUP_RANK-none} $MASTER_ADDR"


def hydra(*numbers):
    return dict(zip(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"], numbers))


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        (hydra("3", "4", "1", "2"), "3 4 1 outward"),
        (hydra("1", "4", "0", "2"), "1 4 none outward"),
        (hydra("3", "4", "3", "4"), "3 4 0 alone"),
        ({"PMI_PORT": "host:1", "PMI_ID": "2"}, "2 4 none outward"),
    ],
    ids=["as planned", "round robin", "one host", "no size"],
)
def test_the_plan_fills_in_only_what_agrees_with_it(programs, told, expected):
    script = [sys.executable, "-I", "-S", start_rank.__file__, "alone", "outward", "a-1:2,b-1:2"]
    assert programs.run([*script, "sh", "-c", SHOW], **told).stdout == f"{expected}\n"
