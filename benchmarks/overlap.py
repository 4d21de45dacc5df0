"""One rank of torch_step.py's transformer on a slow link, with less and with more to compute."""

from __future__ import annotations

from functools import partial

import torch
from peers import start_torch_distributed
from timing import ALONE, median_seconds, report
from torch_step import MODELS, training

import hvdbind.torch as hvd


def measure(sequences: int) -> dict[str, float]:
    make, (_, *sequence) = MODELS["transformer"]
    peers = "hvdbind", ALONE, "DDP"
    built = {peer: training(peer, hvd, make, (sequences, *sequence)) for peer in peers}
    gradients = torch.zeros(sum(parameter.numel() for parameter in make().parameters()))
    work = {peer: step for peer, (step, _) in built.items()}
    seconds = median_seconds({**work, "transfer alone": partial(hvd.allreduce_, gradients)}, 2)
    ours, ddp = (built[peer][1]() for peer in ("hvdbind", "DDP"))
    assert abs(ours - ddp) < 1e-4 * abs(ddp), "the weights differ from DDP's"
    return seconds


if __name__ == "__main__":
    hvd.init()
    start_torch_distributed("gloo")
    report(hvd.rank(), {f"{count} x 32 tokens": measure(count) for count in (2, 24)})
