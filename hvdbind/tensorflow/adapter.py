"""Eager tensors as the engines need them, and the collectives and errors of eager code.

The collectives on objects use the adapter in TF1 too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import tensorflow as tf

from hvdbind.common import collectives
from hvdbind.common.collectives import Call
from hvdbind.common.handles import Collecting
from hvdbind.common.host_arrays import ALIGNMENT, Array, HostArrays, horovod_adapters
from hvdbind.contract import errors
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Spec, Tensor

COPY_UP_TO_BYTES = 1 << 14  # where a copy is quicker than DLPack


def check_is_tensor(tensor: Tensor) -> None:
    if not isinstance(tensor, (tf.Tensor, np.ndarray)):
        raise TypeError(
            f"Expected a dense tensor, not {type(tensor).__name__}. "
            "Convert it with tf.convert_to_tensor, or use the collectives for objects."
        )


class TensorFlow(HostArrays):
    name = "tensorflow"

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        """The device is always the CPU: TensorFlow places tensors as it sees fit."""
        check_is_tensor(tensor)
        return Spec(tensor.dtype.name, tuple(tensor.shape), "cpu")

    def stage(self, tensor: Tensor) -> Array:
        """TensorFlow cannot give a bfloat16 scalar as an array."""
        return super().stage(
            tensor if tensor.ndim or type(tensor) is np.ndarray else tensor.numpy()
        )


def to_tensor(result: Tensor) -> Tensor:
    if isinstance(result, np.ndarray) and result.nbytes > COPY_UP_TO_BYTES:
        lendable = result.dtype.kind in "fiu" and result.ctypes.data % ALIGNMENT == 0
        if lendable and result.flags.writeable:
            return tf.experimental.dlpack.from_dlpack(result.__dlpack__())
    return tf.convert_to_tensor(result)


TENSORFLOW = TensorFlow()
horovod_adapters.append(TENSORFLOW)


# Horovod's exception types for TensorFlow. Eager code may also catch them as in torch.


class CollectiveFailed(tf.errors.FailedPreconditionError, HorovodInternalError):
    pass


class ReplicasDiffer(CollectiveFailed, errors.ReplicasDiffer):
    pass


class InvalidArgument(tf.errors.InvalidArgumentError, ValueError):
    pass


@contextmanager
def as_tensorflow_errors() -> Iterator[None]:
    try:
        yield
    except (CollectiveFailed, InvalidArgument):
        raise
    except errors.ReplicasDiffer as error:
        raise ReplicasDiffer(None, None, str(error)) from None
    except HorovodInternalError as error:
        raise CollectiveFailed(None, None, str(error)) from None
    except ValueError as error:
        raise InvalidArgument(None, None, str(error)) from None


# Collectives in eager code, which need no TensorFlow op.


def start(
    call: Call, tensors: Sequence[Tensor], into: Sequence[Tensor] = (), blocking: bool = False
) -> Handle:
    """`into` has the variables to assign the results to. They may share memory, so no op writes."""
    with as_tensorflow_errors():
        handle = collectives.start(TENSORFLOW, call, tensors, False, blocking)
    return Collecting(handle, partial(_collect, into), as_tensorflow_errors)


def _collect(variables: Sequence[Tensor], arrays: list[Tensor]) -> list[Tensor]:
    results = list(map(to_tensor, arrays))
    for variable, result in zip(variables, results):
        variable.assign(result)
    return list(variables) or results
