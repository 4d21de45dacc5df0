"""Compression for NumPy, which has no bfloat16 of its own."""

import numpy as np

from hvdbind.common.compression import NoneCompressor, casting_compressor

FP16Compressor = casting_compressor(
    f"{__name__}.FP16Compressor", np.float16, lambda a: a.dtype.kind == "f", np.asarray
)


class Compression:
    """The choices for a `compression` argument, which shrink tensors while they travel.

    `none` sends them as they are. `fp16` sends floats as float16, which overflows above 65504, and
    returns them in their own dtype.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
