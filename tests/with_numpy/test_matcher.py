"""The matcher's verdicts, whatever the order of arrival."""

import random

import pytest

from hvdbind.engines.native.matcher import Matcher
from hvdbind.engines.native.messages import DEPARTED, JOIN, WAITING, mask_of


def arrival(ranks, name, kind="allreduce", shape=(1,)):
    signature = kind, 1, 1.0, 1.0, 0, (("float32", shape, "cpu"),)
    return (mask_of(tuple(ranks)), kind, name), signature, (), None


def interleave(queues, chance):
    """Keeps each rank's own order."""
    turns = [rank for rank, queue in queues.items() for _ in queue]
    chance.shuffle(turns)
    return [(rank, queues[rank].pop(0)) for rank in turns]


@pytest.mark.parametrize("seed", range(40))
def test_each_op_gets_one_verdict_and_only_once_no_rank_can_add_to_it(seed):
    chance = random.Random(seed)
    size = chance.randint(1, 6)
    queues, expected = {rank: [] for rank in range(size)}, {}
    for number in range(30):
        members = sorted(chance.sample(range(size), chance.randint(1, size)))
        senders = chance.sample(members, chance.randint(1, len(members)))  # the rest just join
        kind = chance.choice(["allreduce", "allgather"])
        shapes = [(1 + (chance.random() < 0.1),) for _ in senders]
        for rank, shape in zip(senders, shapes):
            queues[rank].append(arrival(members, str(number), kind, shape))
        fails = len(set(shapes)) > 1 or (kind == "allgather" and len(senders) < len(members))
        expected[str(number)] = set(senders), fails
    for queue in queues.values():
        chance.shuffle(queue)
        queue.append((((1 << size) - 1, JOIN, ""), (JOIN,), (), None))

    matcher, verdicts = Matcher(), []
    for rank, event in interleave(queues, chance):
        verdicts += matcher.feed(rank, [event])

    *ops, join = verdicts
    assert {op.key[2]: (set(op.arrivals), bool(op.error)) for op in ops} == expected
    assert len(ops) == len(expected) and not matcher.pending
    assert join.key[1] == JOIN and list(join.arrivals)[-1] == rank
    assert [verdict.serial for verdict in verdicts] == list(range(1, len(verdicts) + 1))


def test_a_departure_fails_only_the_ops_that_need_the_rank():
    matcher = Matcher()
    assert not matcher.feed(0, [arrival([0, 1, 2], "all"), arrival([0, 1], "pair")])
    (failed,) = matcher.feed(2, [(DEPARTED, 2, "has left")])
    assert failed.error == "allreduce 'all' needs rank 2, which has left."
    late, pair = matcher.feed(1, [arrival([0, 1, 2], "all"), arrival([0, 1], "pair")])
    assert (late.error, pair.error) == (failed.error, None)


def test_a_deadlock_needs_a_circle_of_blocked_ranks():
    def block(rank, ranks, name):
        event = arrival(ranks, name)
        return matcher.feed(rank, [event]) + matcher.feed(rank, [(WAITING, "a line", event[0])])

    matcher = Matcher()
    assert not block(0, [0, 1], "a") and not block(1, [1, 2], "b")  # 2 may yet come
    verdicts = block(2, [0, 2, 3], "c")  # whatever 3 does
    assert [verdict.key[2] for verdict in verdicts] == ["a", "b", "c"]
    assert "rank 2 is at a line, waiting for ranks 0, 3 in allreduce 'c'" in verdicts[0].error
    assert not block(0, [0, 1], "d")  # the others are free again
