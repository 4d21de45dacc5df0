"""Starting a collective on either engine, and following one by a handle."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Callable

import mxnet as mx

from hvdbind.common import collectives
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.contract.engine import Submission
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, BROADCAST
from hvdbind.mxnet import c_api, names
from hvdbind.mxnet.adapter import MXNET
from hvdbind.mxnet.autograd import refuse_gradient
from hvdbind.mxnet.scheduling import Scheduled

_unfinished: dict[names.Key, Pending] = {}  # the async ops, by name


class InvalidArgument(mx.MXNetError, ValueError):
    """Horovod's type for MXNet. It is also a ValueError, as in torch."""


def enqueue(call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> list[Tensor]:
    """Returns arrays that MXNet will not let anything read before the op is done."""
    names.free_all()
    outputs, _ = _start(_prepare(call, tensors, in_place))
    return outputs() if in_place else _refusing_gradients(outputs(), tensors)


def _refusing_gradients(outputs: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An alltoall has one more output, with its counts."""
    if not mx.autograd.is_recording():
        return outputs
    return [*map(refuse_gradient, outputs, inputs), *outputs[len(inputs) :]]


def _prepare(call: Call, tensors: Sequence[Tensor], in_place: bool) -> Submission:
    try:
        return collectives.prepare(MXNET, call, tensors, in_place)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None


def _start(submission: Submission) -> tuple[Callable[[], list[Tensor]], Callable[[], bool]]:
    """Returns a way to get the outputs, and one to ask whether that would wait."""
    tensors = submission.tensors
    if submission.in_place and len(set(map(c_api.storage_of, tensors))) < len(tensors):
        # An op that writes to one storage twice would wait for itself.
        outputs, is_done = _start(submission._replace(in_place=False))
        with mx.autograd.pause():
            written = [result.copyto(tensor) for result, tensor in zip(outputs(), tensors)]
        return lambda: written, is_done
    if engine_name() == "horovod":  # whose ops are in MXNet's engine already
        handle = collectives.submit(submission)
        return handle.wait, handle.poll
    scheduled = Scheduled(submission)
    return scheduled.outputs, scheduled.poll


class Pending:
    """The handle of an async op."""

    _is_done: Callable[[], bool]

    def __init__(self, call: Call, tensors: Sequence[Tensor], in_place: bool) -> None:
        submission = _prepare(call, tensors, in_place)
        key = submission.members.id, submission.kind, submission.name
        if key in _unfinished and (names.is_taken(key) or not _unfinished[key]._is_done()):
            raise InvalidArgument(
                f"Duplicate name: {call.kind} {submission.name!r} is still in flight. "
                "Synchronize it first, or use another name."
            )
        self._key = key
        self._recorded = tensors if mx.autograd.is_recording() and not in_place else ()
        self._outputs, self._is_done = _start(submission)
        if call.kind in (ALLREDUCE, BROADCAST):
            self._is_done = _watch(self._outputs())
        _unfinished[key] = self
        if submission.named and not in_place:  # reading its array waits for an op in place, unseen
            names.take(key)

    def poll(self) -> bool:
        if done := self._is_done():
            names.free_all()
        return done

    def wait(self) -> list[Tensor]:
        try:
            outputs = self._outputs()
            for output in outputs:
                output.wait_to_read()
            with mx.autograd.record() if self._recorded else nullcontext():
                return _refusing_gradients(outputs, self._recorded)
        finally:
            names.free_all()
            self._is_done = lambda: True
            if _unfinished.get(self._key) is self:
                del _unfinished[self._key]


def _watch(arrays: Sequence[Tensor]) -> Callable[[], bool]:
    """MXNet cannot be asked whether an array is ready, so an op that does nothing waits for it.

    That op counts as a write, so it has run by the time the program can read the array.
    """
    ready = threading.Event()

    def note(complete: c_api.Completion) -> None:
        ready.set()
        complete(None)

    distinct = {c_api.storage_of(array): array for array in arrays}
    c_api.push([], list(distinct.values()), 0, note, ready.set)
    return ready.is_set
