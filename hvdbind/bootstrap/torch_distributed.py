"""Imports torch for Gloo and its store, with the remedy if that fails."""

from __future__ import annotations

from typing import Any

from hvdbind.contract.errors import HorovodInternalError

try:
    import torch
except ImportError as error:
    raise HorovodInternalError(
        f"Gloo comes with torch, whatever framework you train with, and it does not import "
        f"({error}). Install the CPU build of torch 2.1 or later, as PyTorch's installation guide "
        "describes: the default build can overwrite another framework's cuDNN and NCCL. "
        "Or use MPI instead: pip install mpi4py mpich, then hvdrun --mpi."
    ) from None

dist: Any = torch.distributed

__all__ = ["dist", "torch"]
