"""ignite's Horovod backend, on ranks that it starts itself."""

import ignite.distributed as idist
import pytest
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import MeanSquaredError
from torch.utils.data import DataLoader, TensorDataset

from harness.torch_training import assert_same_weights, make_model, momentum_sgd


def check(local_rank, size):
    rank = idist.get_rank()
    assert idist.get_world_size() == idist.get_nnodes() * idist.get_nproc_per_node() == size
    assert (local_rank, idist.get_node_rank(), idist.device().type) == (rank, 0, "cpu")
    assert idist.all_reduce(rank + 1) == size * (size + 1) // 2
    assert idist.all_reduce(rank, "MAX") == size - 1
    assert idist.broadcast(f"from {rank}", src=1) == "from 1"
    gathered = idist.all_gather(torch.tensor([rank]), group=list(range(1, size)))
    assert gathered.tolist() == (list(range(1, size)) if rank else [0])

    rows = torch.randn(24, 6, generator=torch.Generator().manual_seed(0)).double()
    data, loss = TensorDataset(rows[:, :4], rows[:, 4:]), torch.nn.MSELoss()
    model, reference = idist.auto_model(make_model(rank)), make_model(0)
    optimizer = idist.auto_optim(momentum_sgd(model.parameters()))
    assert hasattr(optimizer, "_allreduce_grad_async")
    batches = idist.auto_dataloader(data, batch_size=6, shuffle=False)
    create_supervised_trainer(model, optimizer, loss).run(batches, max_epochs=2)
    alone = create_supervised_trainer(reference, momentum_sgd(reference.parameters()), loss)
    alone.run(DataLoader(data, 6), max_epochs=2)
    assert_same_weights([model], [reference])

    metrics = create_supervised_evaluator(model, {"error": MeanSquaredError()}).run(batches).metrics
    expected = ((reference(rows[:, :4]) - rows[:, 4:]) ** 2).sum(1).mean().item()
    assert metrics["error"] == pytest.approx(expected)
    print("all checks passed")


idist.spawn("horovod", check, args=(3,), nproc_per_node=3, use_gloo=True)
with idist.Parallel("horovod", nproc_per_node=2) as parallel:
    parallel.run(check, 2)
