"""How each script of this folder ends. All are written for torchrun, and know no other launcher."""

from pathlib import Path

import torch
import torch.distributed as dist


def save(model):
    """Notes the rank's weights, who else is in its group, and whether Gloo has a thread in it."""
    state = model.state_dict()
    weights = {name: getattr(value, "full_tensor", value.clone)() for name, value in state.items()}
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, dist.get_rank())
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    outcome = {"weights": weights, "ranks": ranks, "has_gloo": "gloo" in "".join(threads)}
    torch.save(outcome, f"{dist.get_rank()}.outcome")
    dist.destroy_process_group()
