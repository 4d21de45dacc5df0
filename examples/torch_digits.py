"""Trains a small network on scikit-learn's handwritten digits.

hvdrun -np 2 python examples/torch_digits.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import trange

import hvdbind.torch as hvd  # the one line that differs from a Horovod program

EPOCHS = 20


def load() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train_x, test_x, train_y, test_y = train_test_split(
        images, torch.tensor(digits.target), test_size=0.2, random_state=0
    )
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


def main() -> None:
    hvd.init()
    train, test = load()
    sampler = DistributedSampler(train, num_replicas=hvd.size(), rank=hvd.rank())
    loader = DataLoader(train, batch_size=32, sampler=sampler)

    torch.manual_seed(hvd.rank())  # the replicas start apart, and the broadcast unites them
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), hvd.SyncBatchNorm(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02 * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    progress = trange(EPOCHS, desc="epochs", disable=hvd.rank() != 0)
    for epoch in progress:
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        progress.set_postfix(loss=hvd.allreduce(loss.detach()).item())

    images, labels = test.tensors
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    identical = bool((hvd.allgather(weights[None]) == weights).all())
    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks on the {hvd.engine_name()} engine")
        print(f"test accuracy: {accuracy:.1%}")
        print(f"replicas identical: {identical}")
    if accuracy <= 0.95 or not identical:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
