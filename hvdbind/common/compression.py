"""What Horovod's compressors have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, TypeVar

from hvdbind.contract.framework import Tensor

T = TypeVar("T")


class Compressor:
    """The base of what a `compression` argument takes. It shrinks a tensor while that travels."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns the tensor to send, and the context that `decompress` will need."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        """Returns a result in the form that the input had, from the context `ctx`."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


def casting_compressor(
    path: str, dtype: Any, is_float: Callable[[Tensor], bool], cast: Callable[[Tensor, Any], Tensor]
) -> type[Compressor]:
    """A compressor that sends floats as `dtype` and leaves everything else alone.

    `path` is the module and the name under which the caller keeps it, for a pickle to find it by.
    """

    class Casting(Compressor):
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, Any]:
            return (cast(tensor, dtype), tensor.dtype) if is_float(tensor) else (tensor, None)

        @staticmethod
        def decompress(tensor: Tensor, ctx: Any) -> Tensor:
            return tensor if ctx is None else cast(tensor, ctx)

    Casting.__module__, _, name = path.rpartition(".")
    Casting.__name__ = Casting.__qualname__ = name
    return Casting


def compressed(
    compression: Any, collective: Callable[[Any], list[T]], tensors: Sequence[T]
) -> list[T]:
    """Runs `collective` on the compressed tensors, and decompresses its results."""
    if compression is NoneCompressor or not isinstance(tensors, (list, tuple)):
        return collective(tensors)  # which is also the one to object to a bad argument
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in pairs])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]
