"""A sampler that deals the rest of an epoch again when the ranks change."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized
from itertools import cycle, islice

from torch.utils.data import Sampler

from hvdbind.common import job
from hvdbind.common.basics import rank, size


class ElasticSampler(Sampler[int]):
    """Deals out the indices of `dataset`, and after a reset only those that are not done.

    The ranks take turns along one order, which `shuffle` and `seed` decide, so a single count says
    which samples are done. With `pad`, as in Horovod, fewer than `size()` samples come twice at the
    end of an epoch, so that all ranks take equally many. Without it, end each epoch with `join()`.
    """

    def __init__(
        self, dataset: Sized, shuffle: bool = True, seed: int = 0, pad: bool = True
    ) -> None:
        self.dataset, self.shuffle, self.seed, self.pad = dataset, shuffle, seed, pad
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch afresh, so call it at the end of the one before."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has finished a batch, so that a reset does not deal it again.

        `batch_idx` has no effect, since batches are recorded in order.
        """
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch and the number of samples that are done."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Goes on from what `state_dict` has returned."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the samples that are left among the ranks that the job has now."""
        self.rank: int = rank()
        self.num_replicas: int = size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        left = self.remaining_indices = order[self.processed_num :]
        self.total_size = len(left) + (-len(left) % self.num_replicas if self.pad else 0)
        self.indices = list(islice(cycle(left), self.rank, self.total_size, self.num_replicas))
        self.num_samples = len(self.indices)

    def _follow_the_job(self) -> None:
        """A sampler that no state holds, or a pickle from another rank, has the wrong share."""
        if job.running and (self.rank, self.num_replicas) != (rank(), size()):
            self.reset()

    def __iter__(self) -> Iterator[int]:
        self._follow_the_job()
        return iter(self.indices)

    def __len__(self) -> int:
        self._follow_the_job()
        return self.num_samples
