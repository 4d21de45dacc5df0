"""Trains for two epochs, and checks the result against one process. Each step takes 6 samples."""

import copy
import os
import random

import torch

import hvdbind.torch as hvd
from harness.durable import end_if_due

DATA = torch.arange(48, dtype=torch.float64).reshape(24, 2).sin()


class Warming(torch.nn.Module):
    """What it counts is a plain attribute, and its buffer is in no `state_dict`."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("offset", torch.tensor(random.random()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls) + self.offset


def build():
    layers = torch.nn.Linear(2, 3), Warming(), torch.nn.Linear(3, 1)
    model = torch.nn.Sequential(*layers).double()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (
            (torch.arange(parameter.numel()) + number).cos().view_as(parameter).double()
        )
    optimizer = torch.optim.Adam(model[0].parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def step(model, optimizer, scheduler, indices):
    model.zero_grad()
    model(DATA[indices]).square().mean().backward()
    optimizer.step()
    if model[1].calls < 2:
        scheduler.step()
    elif model[1].calls == 2:  # as a program that unfreezes a layer
        optimizer.add_param_group({"params": list(model[2].parameters()), "lr": 0.05})


@hvd.elastic.run
def train(state):
    while state.epoch < 2:
        indices, length = list(state.sampler), 6 // hvd.size()
        for start in range(0, len(indices), length):
            batch = indices[start : start + length]
            step(state.model, state.optimizer, state.scheduler, batch)
            state.batches = [*state.batches, hvd.allgather(torch.tensor(batch)).tolist()]
            state.sampler.record_batch(start, length)
            end_if_due(len(state.batches))
            state.commit()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)


hvd.init()
model, optimizer, scheduler = build()
sampler = hvd.elastic.ElasticSampler(DATA, seed=os.getpid())
state = hvd.elastic.TorchState(
    model, hvd.DistributedOptimizer(optimizer), scheduler=scheduler, sampler=sampler, epoch=0,
    batches=[], first=None,
)  # fmt: skip
state.first = copy.deepcopy(model[1].offset)
train(state)

for epoch in (state.batches[:4], state.batches[4:]):
    assert sorted(index for batch in epoch for index in batch) == list(range(24))
alone = build()
alone[0][1].offset = state.first
for batch in state.batches:
    step(*alone, batch)
torch.testing.assert_close(list(model.parameters()), list(alone[0].parameters()))
print("as one process")
