"""One rank of torch_step.py's transformer with Adam: shard_state.py time|state METHOD..."""

from __future__ import annotations

import sys

import torch
from methods import distribute, ranks_agree, relative_error, weights
from peers import start_torch_distributed
from timing import DDP_ZERO, OURS, median_seconds, report
from torch.optim import Optimizer
from torch_step import MODELS, stepping

import hvdbind.torch as hvd


def largest_state(method: str, optimizer: Optimizer, model_bytes: int) -> int:
    states = (optimizer.optim if method == DDP_ZERO else optimizer).state.values()
    tensors = [value for state in states for value in state.values() if torch.is_tensor(value)]
    # A view may keep more memory alive than it shows.
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    by_rank = hvd.allgather_object(sum(storage.nbytes() for storage in storages.values()))
    assert sum(by_rank) >= 2 * model_bytes, f"a part of the state of {method} was not counted"
    return max(by_rank)


def main(measured: str, methods: list[str]) -> None:
    (make, batch), models, optimizers, steps = MODELS["transformer"], {}, {}, {}
    for method in methods:
        torch.manual_seed(0)
        model = make()
        initial = weights(model)
        models[method], optimizers[method] = distribute(method, hvd, model, torch.optim.Adam, 1e-4)
        steps[method] = stepping(models[method], optimizers[method], batch, hvd.rank())
        steps[method]()
    if measured == "time":
        figures = {"step": median_seconds(steps, 8)}
    else:
        nbytes = {
            name: largest_state(name, each, initial.nbytes) for name, each in optimizers.items()
        }
        figures = {"state in bytes": nbytes}
    for method, model in models.items():
        error = relative_error(weights(model) - initial, weights(models[OURS]) - initial)
        assert ranks_agree(hvd, model) and error < 0.01, f"{method} is wrong"
    report(hvd.rank(), figures)


if __name__ == "__main__":
    hvd.init()
    start_torch_distributed("gloo")
    main(sys.argv[1], sys.argv[2:])
