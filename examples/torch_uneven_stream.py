"""A stream of files of different lengths, so that the ranks run out at different times.

hvdrun -np 2 python examples/torch_uneven_stream.py
"""

from collections.abc import Iterator
from pathlib import Path

import digits
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import hvdbind.torch as hvd

FOLDER = Path("digit_files")


class Files(IterableDataset):
    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        for path in hvd.data.shard(sorted(FOLDER.glob("*.npz"))):
            with np.load(path) as file:
                yield from zip(file["images"], file["labels"])


def main() -> None:
    hvd.init()
    train_x, train_y, test_x, test_y = digits.load(rank=0, size=1)
    with hvd.local_rank_zero_first():
        if not FOLDER.exists():
            FOLDER.mkdir()
            for number, rows in enumerate(np.split(np.arange(len(train_x)), [400, 600, 900, 1200])):
                np.savez(FOLDER / str(number), images=train_x[rows], labels=train_y[rows])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    loader = DataLoader(Files(), batch_size=32, num_workers=1, persistent_workers=True)
    for _ in range(20):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        # A rank that joined early missed the last steps, so it takes over the last one's state.
        last = hvd.join()
        hvd.broadcast_parameters(model.state_dict(), root_rank=last)
        hvd.broadcast_optimizer_state(optimizer, root_rank=last)

    accuracy = (model(torch.tensor(test_x)).argmax(1).numpy() == test_y).mean()
    digits.report(hvd, accuracy, [tensor.numpy() for tensor in model.state_dict().values()])


if __name__ == "__main__":
    main()
