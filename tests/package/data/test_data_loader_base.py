"""The base classes for data loaders."""

import copy
import multiprocessing
import threading

import pytest

from harness.programs import eventually
from hvdbind.data import AsyncDataLoaderMixin, BaseDataLoader


class Numbers(BaseDataLoader):
    def __init__(self, batches):
        self.batches, self.read = batches, 0

    def _iterate(self):
        for batch in self.batches:
            self.read += 1
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def _process_batch(self, batch):
        return batch and batch * 10


class AsyncNumbers(AsyncDataLoaderMixin, Numbers):
    pass


@pytest.mark.parametrize("queue_size", [0, 1, 64])
def test_each_epoch_is_whole_even_with_none_as_a_batch(queue_size):
    loader = AsyncNumbers(queue_size, batches=[1, None, 3])
    assert list(iter(Numbers([1, None, 3]))) == [10, None, 30]
    assert [list(iter(loader)) for _ in range(3)] == [[10, None, 30]] * 3
    loader.close_async_loader()


def test_it_reads_ahead_only_as_far_as_its_queue_and_closing_ends_the_thread():
    before, loader = set(threading.enumerate()), AsyncNumbers(4, batches=range(1, 100))
    assert next(iter(loader)) == 10
    eventually(lambda: loader.read == 1 + 4 + 1)
    loader.close_async_loader()
    assert loader.read == 6 and set(threading.enumerate()) <= before


def test_an_error_is_raised_in_every_epoch_and_none_hangs():
    loader = AsyncNumbers(batches=[1, KeyError("lost")])
    for _ in range(3):
        with pytest.raises(KeyError, match="lost"):
            list(iter(loader))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_copy_or_a_fork_of_a_loader_that_is_reading_has_a_whole_epoch():
    def read_an_epoch(loader):
        assert list(iter(loader)) == [10, 20, 30]
        loader.close_async_loader()

    loader = AsyncNumbers(1, batches=[1, 2, 3])
    next(iter(loader))
    read_an_epoch(copy.deepcopy(loader))
    child = multiprocessing.get_context("fork").Process(
        target=read_an_epoch, args=[loader], daemon=True
    )
    child.start()
    child.join(60)
    loader.close_async_loader()
    assert child.exitcode == 0
