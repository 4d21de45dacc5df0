"""`data.shard` gives each item to one reader, or says why it cannot."""

import random
from itertools import chain

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

pytestmark = pytest.mark.min_ranks(2)
ROWS = list(range(40))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


def read(hvd, share, workers=0):
    """What all ranks have read together, or the errors of those that raised."""
    try:
        own, errors = [int(row) for row in DataLoader(share, None, num_workers=workers)], []
    except RuntimeError as error:
        own, errors = [], [str(error)]
    return [*chain(*hvd.allgather_object(errors))] or sorted(chain(*hvd.allgather_object(own)))


def shuffled(seed):
    return random.Random(seed).sample(ROWS, len(ROWS))


def test_a_stream_that_divides_itself(hvd):
    def by_worker():
        return ROWS[get_worker_info().id :: get_worker_info().num_workers]

    assert read(hvd, hvd.data.shard(Stream(by_worker)), workers=2) == ROWS
    assert read(hvd, hvd.data.shard(Stream(lambda: hvd.data.shard(ROWS)))) == ROWS
    assert read(hvd, hvd.data.shard(hvd.data.shard(ROWS))) == ROWS


def test_an_order_that_differs_is_an_error(hvd):
    own = shuffled(hvd.rank())
    for share, workers in [
        (hvd.data.shard(Stream(lambda: own)), 0),
        (hvd.data.shard(Stream(lambda: shuffled(get_worker_info().seed))), 2),
        (hvd.data.shard(own), 1),
        (hvd.data.shard(torch.tensor(own)), 0),
    ]:
        assert "different orders" in str(read(hvd, share, workers)[0])


def test_an_order_may_change_with_the_epoch_while_ranks_stop_early_in_turns(hvd):
    for epoch in range(6):
        for items in [shuffled(epoch), iter(shuffled(epoch))]:
            rows = iter(hvd.data.shard(items))
            own = [next(rows)] if epoch % 2 == hvd.rank() else list(rows)
            assert own == shuffled(epoch)[hvd.rank() :: hvd.size()][: len(own)]
        hvd.barrier()


def test_each_reader_may_augment_in_its_own_way(hvd):
    noisy = Stream(lambda: (row + torch.rand(()).item() / (2 + hvd.rank()) for row in ROWS))
    assert read(hvd, hvd.data.shard(noisy)) == ROWS
    flags = [0, 1] * 20
    assert len(read(hvd, hvd.data.shard(flags[::-1] if hvd.rank() else flags))) == 40
