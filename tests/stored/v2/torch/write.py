"""Wrote the file beside it, with hvdbind at commit cf0d3b5. Do not write it again.

hvdrun -np 2 python write.py
"""

import pickle
from pathlib import Path

import torch
from torch import nn

import hvdbind.torch as hvd

hvd.init()
model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
model(torch.tensor([1.0 + hvd.rank()])).backward()
optimizer.step()
schedule.step()
if hvd.rank() == 0:
    state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, losses=[2.0])
    (Path(__file__).parent / "state.pickle").write_bytes(pickle.dumps(state))
