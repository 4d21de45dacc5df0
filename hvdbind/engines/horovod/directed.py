"""The ops that Horovod lacks, built from those that it has.

A reduce is an allreduce, a gather and a scatter are alltoalls, and a message is a broadcast within
the pair. Before a scatter or a message, a small broadcast tells the others what the tensor is like.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdbind.contract.engine import Handle, Submission
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import (
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GATHER,
    ITEM_BYTES,
    REDUCE,
    SCATTER,
    SEND,
    Sum,
)

KINDS = (REDUCE, GATHER, SCATTER, SEND)
MOST_DIMENSIONS = 64

_DTYPES = list(ITEM_BYTES)
_DEVICE_LETTERS = 8
_HEADER_LENGTH = 5 + MOST_DIMENSIONS
_serials = itertools.count()

Submit = Callable[[Submission], Handle]


class _Header(NamedTuple):
    spec: Spec
    flag: bool
    serial: int  # which keeps apart the transfers that follow headers of one name

    def encode(self) -> NDArray[Any]:
        dtype, shape, device = self.spec
        if len(shape) > MOST_DIMENSIONS:
            raise ValueError(f"A tensor may have at most {MOST_DIMENSIONS} dimensions here.")
        kind = int.from_bytes(device.encode()[:_DEVICE_LETTERS], "little")
        fields = [_DTYPES.index(dtype), kind, self.flag, self.serial, len(shape), *shape]
        return np.array(fields + [0] * (_HEADER_LENGTH - len(fields)), np.int64)

    @classmethod
    def decode(cls, numbers: NDArray[Any]) -> _Header:
        dtype, kind, flag, serial, rank, *sizes = numbers.tolist()
        device = kind.to_bytes(_DEVICE_LETTERS, "little").rstrip(b"\0").decode()
        return cls(Spec(_DTYPES[dtype], tuple(sizes[:rank]), device), bool(flag), serial)


class _Flagged(NamedTuple):
    """Horovod's messages have no room for a flag, so it travels in an op of its own."""

    data: Handle
    flag: Handle | None
    is_flagged: Callable[[], bool]

    def poll(self) -> bool:
        return (self.flag is None or self.flag.poll()) and self.data.poll()

    def wait(self) -> list[Tensor]:
        try:
            self.is_flagged()
        finally:
            results = self.data.wait()
        return results


def start(submission: Submission, rank: int, submit: Submit) -> Handle:
    """The kind goes into the name, so that the op cannot match the one that it is built from."""
    kind, ranks = submission.kind, submission.members.ranks
    submission = submission._replace(name=f"{kind}.{submission.name}")
    if kind in (SCATTER, SEND):
        return _after_header(submission, rank, submit)
    if kind == GATHER:
        splits = tuple(submission.specs[0].shape[0] * (each == submission.root) for each in ranks)
        data = submit(submission._replace(kind=ALLTOALL, splits=splits))
    else:
        data = submit(submission._replace(kind=ALLREDUCE))
    if submission.flag is None:
        return data
    counting = _on_numbers(submission, np.array([submission.flag], np.int32))
    count = submit(counting._replace(kind=ALLREDUCE, name=f"{submission.name}.flag", op=Sum))
    return _Flagged(data, count, lambda: bool(submission.framework.to_numpy(count.wait()[0]).any()))


def _after_header(submission: Submission, rank: int, submit: Submit) -> Handle:
    """It waits for the header, since Horovod does not say when an op is done."""
    framework, is_root = submission.framework, rank == submission.root
    numbers = np.zeros(_HEADER_LENGTH, np.int64)
    if is_root:
        numbers = _Header(submission.specs[0], bool(submission.flag), next(_serials)).encode()
    try:
        (arrived,) = submit(_on_numbers(submission, numbers)._replace(kind=BROADCAST)).wait()
    except Exception as error:
        return _Failed(error)
    header = _Header.decode(np.asarray(framework.to_numpy(arrived)))
    is_message = submission.kind == SEND
    data = submission._replace(
        kind=BROADCAST if is_message else ALLTOALL,
        name=f"{submission.name} (data {header.serial})",
        named=True,
    )
    if not is_root:
        own = framework.empty(header.spec if is_message else header.spec.with_rows(0))
        data = data._replace(
            tensors=(own,), specs=(framework.describe(own, False),), in_place=is_message,
            splits=(0,) * len(submission.members.ranks),
        )  # fmt: skip
    return _Flagged(submit(data), None, lambda: header.flag)


def _on_numbers(submission: Submission, numbers: NDArray[Any]) -> Submission:
    framework = submission.framework
    tensor = framework.from_numpy(numbers)
    return submission._replace(tensors=(tensor,), specs=(framework.describe(tensor, False),))


class _Failed(NamedTuple):
    """An op's error is for whoever waits for it."""

    error: Exception

    def poll(self) -> bool:
        return True

    def wait(self) -> list[Tensor]:
        raise self.error
