"""The store that the ranks share."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from harness.sharding import in_a_group

pytestmark = pytest.mark.min_ranks(2)


def answers_of(store):
    binary, before = bytes(range(256)) * 1000, store.num_keys()
    store.set("text", "größe")
    store.multi_set(["binary", "empty"], [binary, b""])
    store.append("text", "!")
    store.wait(["text", "binary"])
    return [
        *store.multi_get(["text", "binary", "empty"]),
        *(store.add("count", amount) for amount in (2, -5)),
        store.get("count"),
        *(store.compare_set(*given) for given in [("new", "x", "1"), ("new", "", "2")]),
        *(store.compare_set(*given) for given in [("new", "x", "3"), ("new", "2", "4")]),
        *(store.check(keys) for keys in [["new"], ["new", "unknown"]]),
        *(store.delete_key("new") for _ in range(2)),
        store.num_keys() - before,
        store.clone().get("text"),
    ]


@in_a_group
def test_it_answers_as_torchs_own_store_does(hvd):
    if not hvd.rank():
        theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        assert answers_of(dist.group.WORLD.get_group_store()) == answers_of(theirs)
    hvd.barrier()


@in_a_group
def test_the_ranks_see_each_others_calls_in_one_order(hvd):
    store, rank, size = dist.group.WORLD.get_group_store(), hvd.rank(), hvd.size()
    tickets = [store.add("tickets", 1) for _ in range(20)]
    drawn = [ticket for own in hvd.allgather_object(tickets) for ticket in own]
    assert sorted(drawn) == list(range(1, 20 * size + 1))
    for turn in range(2 * size):
        if rank == turn % size:
            store.set("latest", str(turn))
        dist.barrier()
        assert int(store.get("latest")) == turn
        dist.barrier()
    store.set(f"from {rank}", str(rank))
    assert [int(store.get(f"from {other}")) for other in range(size)] == list(range(size))
    with pytest.raises(RuntimeError, match=r"never in torch's store has timed out after 0\.1 s"):
        store.wait(["never"], timedelta(seconds=0.1))


def test_each_default_group_begins_with_an_empty_one(hvd):
    @in_a_group
    def count():
        total = dist.group.WORLD.get_group_store().add("count", 1)
        dist.barrier(dist.new_group(backend="gloo"))
        return total

    assert max(count(), count()) <= hvd.size()
