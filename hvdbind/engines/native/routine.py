"""A blocking allreduce that has run before, with all that does not change worked out.

It sends the very message that an operation would, so each rank may take either road.
"""

from __future__ import annotations

from typing import Callable

from hvdbind.contract.engine import Handle, Request
from hvdbind.contract.framework import Tensor
from hvdbind.contract.transport import Span
from hvdbind.engines.native.messages import pack, split_at_name
from hvdbind.engines.native.operation import TensorOperation, describe, reduction, size_in_bytes


class _Finished:
    __slots__ = ("results",)
    results: list[Tensor]

    def poll(self) -> bool:
        return True

    def wait(self) -> list[Tensor]:
        return self.results


class AllreduceRoutine:
    def __init__(self, request: Request, room: int, attempt: Attempt) -> None:
        (spec,) = request.specs
        self.request = request._replace(tensors=())
        self.key, self.signature = describe(request)
        self.how = reduction(request, spec[0])
        self._shape, self._nbytes = spec[1], size_in_bytes(spec)
        self.carried_bytes = self._nbytes if self._nbytes < room else 0
        payload = bytes(self._nbytes) if self._nbytes < room else None
        self._head, self._tail = split_at_name((self.key, self.signature, (), payload))
        self._header = self._head + pack(request.name) + self._tail
        self._framework, self._in_place = request.framework, request.in_place
        self._attempt = attempt

    def start(self, tensor: Tensor, name: str | None) -> Handle | None:
        framework, in_place = self._framework, self._in_place
        source = target = framework.stage(tensor)
        start = end = framework.address(source)
        if not in_place:
            target = framework.allocate(source, self._shape)
            end = framework.address(target)
        header = self._head + pack(name) + self._tail if name else self._header
        outcome = self._attempt(self, header, (start, end, self._nbytes), tensor, name)
        if outcome is not True:
            return outcome or None
        finished = _Finished()
        finished.results = [framework.deliver(target, tensor, in_place)]
        return finished

    def request_for(self, tensor: Tensor, name: str | None) -> Request:
        return self.request._replace(tensors=(tensor,), name=name or self.request.name)


Attempt = Callable[[AllreduceRoutine, bytes, Span, Tensor, "str | None"], "TensorOperation | bool"]
"""True if the span is reduced, False if nothing was sent, or else the op to wait for."""
