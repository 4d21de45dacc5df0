"""A pipeline with a stage on each of two ranks."""

import os

import torch
import torch.distributed as dist
from outcome import save
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from harness.torch_training import batch, make_model, momentum_sgd

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
part = make_model()[2:] if rank else make_model()[:2]
stage = PipelineStage(part, rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 5, torch.nn.functional.mse_loss)
optimizer = momentum_sgd(part.parameters())
for step in range(3):
    inputs, targets = batch(0, step)
    optimizer.zero_grad()
    schedule.step(target=targets) if rank else schedule.step(inputs)
    optimizer.step()
save(part)
