"""Looks for gradients that are not finite, as an op of MXNet's engine that comes before theirs."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import mxnet as mx

from hvdbind.contract.framework import Spec, Tensor
from hvdbind.mxnet import c_api
from hvdbind.mxnet.adapter import MXNET
from hvdbind.mxnet.compression import FP16Compressor
from hvdbind.training.buckets import partition
from hvdbind.training.finite import positions_not_finite


class _Sent(NamedTuple):
    name: str
    array: Tensor
    spec: Spec


class Sentry:
    def __init__(self, compression: Any) -> None:
        self._compression = compression
        self._known: dict[str, _Sent] = {}  # as asking MXNet each time is slow

    def look(self, grads: Mapping[str, Tensor], status: Tensor = None, index: int = 0) -> list[str]:
        """Returns a list that gets the names of those found, before each is reduced.

        If it finds any, it also sets the number at `index` of the float64 array `status`. It goes
        by buckets from the last layer on, so that those can be reduced during the backward pass.
        """
        found: list[str] = []

        def inspect(bucket: Sequence[_Sent], complete: c_api.Completion) -> None:
            sizes = [prod(each.spec.shape) for each in bucket]
            positions = positions_not_finite(
                (spec.dtype, size and c_api.address_of(array), size)
                for (_, array, spec), size in zip(bucket, sizes)
            )
            found[:0] = [bucket[position].name for position in positions]
            if positions and status is not None:
                (ctypes.c_double * (index + 1)).from_address(MXNET.address(status))[index] = 1
            complete(None)

        sent = list(map(self._on_host, grads, grads.values()))
        for bucket in reversed(partition(sent, None, lambda each: each.spec.nbytes)):
            reads, writes = [each.array for each in bucket], [] if status is None else [status]
            c_api.push(reads, writes, 0, partial(inspect, bucket), lambda: None)
        return found

    def _on_host(self, name: str, grad: Tensor) -> _Sent:
        """The gradient as it is sent, or from a GPU only its sum."""
        sent = self._compression.compress(grad)[0] if self._compression is FP16Compressor else grad
        if name not in self._known or self._known[name].array is not sent:
            self._known[name] = _Sent(name, sent, MXNET.describe(sent, False))
        if self._known[name].spec.device != "gpu":
            return self._known[name]
        total = sent.astype("float32", copy=False).sum().copyto(mx.cpu())
        return _Sent(name, total, Spec("float32", (1,), "cpu"))
