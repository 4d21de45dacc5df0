"""Importing this makes `torch.distributed.init_process_group("hvdbind")` run on our engine."""

from __future__ import annotations

import torch

from hvdbind.common.extension import parse_version

OLDEST_TORCH = "2.4"

if parse_version(torch.__version__) < parse_version(OLDEST_TORCH):
    raise ImportError(
        f"hvdbind's backend for torch.distributed needs torch {OLDEST_TORCH} or later, and "
        f"{torch.__version__} is installed. Upgrade torch, or use one of its own backends."
    )

from hvdbind.torch.distributed.registration import register as register

register()
