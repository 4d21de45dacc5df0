"""FSDP2, whose mesh makes the process group."""

import os

from outcome import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

from harness.torch_training import batch, make_model, momentum_sgd

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
model = make_model()
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = momentum_sgd(model.parameters())
for step in range(3):
    inputs, targets = batch(mesh.get_rank(), step)
    optimizer.zero_grad()
    mse_loss(model(inputs), targets).backward()
    optimizer.step()
save(model)
