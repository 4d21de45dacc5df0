"""ignite's Horovod backend.

hvdrun -np 2 --as-horovod python examples/ignite_digits.py
"""

import digits
import horovod.torch as hvd
import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn
from torch.utils.data import TensorDataset


def train(local_rank: int) -> None:
    torch.manual_seed(idist.get_rank())
    train_x, train_y, test_x, test_y = map(torch.tensor, digits.load(rank=0, size=1))
    model = idist.auto_model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = idist.auto_optim(torch.optim.Adam(model.parameters(), lr=0.01))
    batches = idist.auto_dataloader(TensorDataset(train_x, train_y), batch_size=64)
    create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss()).run(batches, max_epochs=20)
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    state = evaluator.run(idist.auto_dataloader(TensorDataset(test_x, test_y), batch_size=64))
    weights = [tensor.numpy() for tensor in model.state_dict().values()]
    digits.report(hvd, state.metrics["accuracy"], weights)


with idist.Parallel(backend="horovod") as parallel:
    parallel.run(train)
