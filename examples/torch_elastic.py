"""Trains on while workers come and go. To show it, worker 0 kills itself in the third epoch.

hvdrun -np 3 --min-np 2 python examples/torch_elastic.py
"""

import os
import signal

import digits
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvdbind.torch as hvd

EPOCHS, BATCH = 15, 16

hvd.init()
doomed = hvd.rank() == 0 and hvd.size() > 2
train_x, train_y, test_x, test_y = map(torch.from_numpy, digits.load(rank=0, size=1))
data = TensorDataset(train_x, train_y)
sampler = hvd.elastic.ElasticSampler(data)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while sampler.epoch < EPOCHS:
        for index, (images, labels) in enumerate(DataLoader(data, BATCH, sampler=sampler)):
            if doomed and (sampler.epoch, index) == (2, 10):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            sampler.record_batch(index, BATCH)
            state.commit()
        sampler.set_epoch(sampler.epoch + 1)
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, sampler=sampler))
accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
digits.report(hvd, accuracy, [parameter.detach().numpy() for parameter in model.parameters()])
