"""The report's conclusion, from given times."""

import pytest

from hvdbind.engines.native.report import RankTimes, report

FAST, SLOW = 900e6, 12e6


def times(*ranks, speeds=None):
    """Each rank has a host, and its seconds of computing, waiting and transferring."""
    names = "computing", "waiting", "transferring"
    return {
        rank: RankTimes("abc"[rank], dict(zip(names, seconds)), (speeds or {}).get(rank, []))
        for rank, seconds in enumerate(ranks)
    }


def ring(slow_sender=None):
    return {
        rank: [(other, SLOW if rank == slow_sender else FAST) for other in {0, 1, 2} - {rank}]
        for rank in range(3)
    }


@pytest.mark.parametrize(
    ("given", "finding", "advice"),
    [
        (
            times((2, 3, 5), (2, 3, 5), (2, 0, 8), speeds=ring(slow_sender=1)),
            "The link of b is slow.",
            "--network-interface",
        ),
        (
            times((2, 7, 1), (2, 7, 1), (9, 0, 1), speeds=ring(slow_sender=1)),
            "The straggler is rank 2, on c: the others waited 7.00 s longer",
            "OMP_NUM_THREADS",
        ),
        (
            times((2, 0, 8), (2, 5, 3), speeds={0: [(1, FAST)], 1: [(0, SLOW)]}),
            "The link from b to a is slow.",
            "--network-interface",
        ),
        (times(*[(5, 1, 4)] * 3, speeds=ring()), "There is no straggler. Comm", "Compression.bf16"),
        (times(*[(5, 1, 4)] * 3), "There is no straggler. Comm", "backward_passes_per_step"),
        (times((30, 0.1, 0), (10, 0.1, 0)), "There is no straggler.", "no setting"),
        (times((1, 0, 0)), "There is no straggler.", "no setting"),
    ],
    ids=["link", "rank", "two hosts", "all links", "one host", "rank 0 evaluates", "alone"],
)
def test_the_largest_loss_is_named_with_a_setting_to_try(given, finding, advice):
    *_, found, advised = report(given).splitlines()
    assert found.startswith(finding) and advice in advised
