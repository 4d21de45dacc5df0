"""Gradient compression for TensorFlow."""

import tensorflow as tf

from hvdbind.common.compression import Compressor, NoneCompressor, casting_compressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor, BF16Compressor = (
    casting_compressor(
        f"{__name__}.{name}", dtype, lambda tensor: tf.as_dtype(tensor.dtype).is_floating, tf.cast
    )
    for name, dtype in [("FP16Compressor", tf.float16), ("BF16Compressor", tf.bfloat16)]
)


class Compression:
    """The choices for a `compression` argument, which shrink tensors while they travel.

    `none` sends them as they are. `fp16` and `bf16` send floats in 16 bits, and return them in
    their own dtype. `fp16` overflows above 65504.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
