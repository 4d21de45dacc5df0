"""Gradient compression for torch."""

import torch

from hvdbind.common.compression import Compressor, NoneCompressor, casting_compressor
from hvdbind.training.powersgd import PowerSGD

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor, BF16Compressor = (
    casting_compressor(f"{__name__}.{name}", dtype, torch.is_floating_point, torch.Tensor.to)
    for name, dtype in [("FP16Compressor", torch.float16), ("BF16Compressor", torch.bfloat16)]
)


class Compression:
    """The choices for a `compression` argument, which shrink tensors while they travel.

    `none` sends them as they are. `fp16` and `bf16` send floats in 16 bits, and return them in
    their own dtype. `fp16` overflows above 65504.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor

    @staticmethod
    def powersgd(rank: int = 4) -> PowerSGD:
        """For `DistributedOptimizer` alone: sends each gradient as two matrices of `rank` columns.

        What those leave out is added to the next step's gradient, which takes one more copy of the
        gradients on each rank. Gradients that would not shrink, such as those of biases, go whole.
        Raises ValueError unless `rank` is an integer of 1 or more.
        """
        return PowerSGD(rank)
