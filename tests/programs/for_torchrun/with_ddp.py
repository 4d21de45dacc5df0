"""DDP, on the backend that the argument names, if there is one."""

import sys

import torch.distributed as dist
from outcome import save
from torch.nn.parallel import DistributedDataParallel

from harness.torch_training import make_model, momentum_sgd, train

dist.init_process_group(*sys.argv[1:])
model = DistributedDataParallel(make_model(seed=dist.get_rank()))
train(model, momentum_sgd(model.parameters()), [dist.get_rank()])
save(model.module)
