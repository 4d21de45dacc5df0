"""Gradient compression for torch."""

import torch

from hvdbind.common.compression import Compressor, NoneCompressor, casting_compressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor, BF16Compressor = (
    casting_compressor(f"{__name__}.{name}", dtype, torch.is_floating_point, torch.Tensor.to)
    for name, dtype in [("FP16Compressor", torch.float16), ("BF16Compressor", torch.bfloat16)]
)


class Compression:
    """The choices for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
