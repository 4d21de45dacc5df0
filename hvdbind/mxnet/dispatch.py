"""Starting a collective on either engine, and following one by a handle."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Callable

from hvdbind.common import collectives
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.contract.engine import Request
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, BROADCAST
from hvdbind.mxnet import c_api
from hvdbind.mxnet.adapter import MXNET
from hvdbind.mxnet.scheduling import Scheduled

_unfinished: dict[tuple[int, str, str], Pending] = {}  # the async ops, by name


def enqueue(call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> list[Tensor]:
    """Returns arrays that MXNet will not let anything read before the op is done."""
    outputs, _ = _start(collectives.prepare(MXNET, call, tensors, in_place))
    return outputs()


def _start(request: Request) -> tuple[Callable[[], list[Tensor]], Callable[[], bool]]:
    """Returns a way to get the outputs, and one to ask whether that would wait."""
    if engine_name() == "horovod":  # whose ops are in MXNet's engine already
        handle = collectives.submit(request)
        return handle.wait, handle.poll
    scheduled = Scheduled(request)
    return scheduled.outputs, scheduled.poll


class Pending:
    """The handle of an async op."""

    def __init__(self, call: Call, tensors: Sequence[Tensor], in_place: bool) -> None:
        request = collectives.prepare(MXNET, call, tensors, in_place)
        key = request.members.id, request.kind, request.name
        if key in _unfinished and not _unfinished[key].poll():
            raise ValueError(f"Duplicate name: {call.kind} {request.name!r} is still in flight.")
        self._key = key
        self._outputs, self._is_done = _start(request)
        if call.kind in (ALLREDUCE, BROADCAST):
            self._is_done = _watch(self._outputs())
        _unfinished[key] = self

    def poll(self) -> bool:
        return self._is_done()

    def wait(self) -> list[Tensor]:
        try:
            outputs = self._outputs()
            for output in outputs:
                output.wait_to_read()
            return outputs
        finally:
            self._is_done = lambda: True
            if _unfinished.get(self._key) is self:
                del _unfinished[self._key]


def _watch(arrays: Sequence[Tensor]) -> Callable[[], bool]:
    """MXNet cannot be asked whether an array is ready, so an op that does nothing reads it."""
    ready = threading.Event()
    c_api.push(arrays, [], 0, lambda complete: complete(None), ready.set)
    return ready.is_set
