"""Requests as calls of horovod.torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from hvdbind.contract.engine import Request
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST


@contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, NotImplementedError):
            raise
        raise HorovodInternalError(str(error)) from error


class Calls:
    def __init__(self, horovod: ModuleType) -> None:
        self._horovod = horovod

    def join(self, device: int) -> int:
        with _our_errors():
            return int(self._horovod.join(device))

    def submit(self, request: Request, process_set: Any) -> _Handle:
        with _our_errors():
            if request.kind == BARRIER:
                self._horovod.barrier(process_set)
                return _Handle(self._horovod, request, [])
            tensors = [_acceptable(tensor) for tensor in request.tensors]
            # Horovod takes a group to be all of the first tensor's type.
            if len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1:
                parts = [(request.name, tensors)]
            else:
                parts = [(f"{request.name}.{i}", [tensor]) for i, tensor in enumerate(tensors)]
            handles = [self._start(request, group, name, process_set) for name, group in parts]
        return _Handle(self._horovod, request, handles)

    def _start(self, request: Request, tensors: list[Tensor], name: str, process_set: Any) -> int:
        options: dict[str, Any] = {"name": name, "process_set": process_set}
        if request.kind == BROADCAST:
            options["root_rank"] = request.root
        elif request.kind == ALLTOALL:
            options["splits"] = list(request.splits)
        elif request.kind != ALLGATHER:
            options["op"] = request.op
            options["prescale_factor"] = request.prescale
            options["postscale_factor"] = request.postscale
        grouped = len(tensors) > 1
        in_place = request.in_place and request.kind in (ALLREDUCE, BROADCAST)
        function = f"{'grouped_' * grouped}{request.kind}_async{'_' * in_place}"
        return int(getattr(self._horovod, function)(tensors if grouped else tensors[0], **options))


def _acceptable(tensor: torch.Tensor) -> torch.Tensor:
    """Horovod refuses gaps and bfloat16, and would miss a lazy negation."""
    plain = tensor.detach().resolve_neg().contiguous()
    return plain.float() if plain.dtype == torch.bfloat16 else plain


class _Handle:
    def __init__(self, horovod: ModuleType, request: Request, handles: list[int]) -> None:
        self._horovod = horovod
        self._request = request
        self._handles = handles
        self._results: list[Tensor] | None = None
        self._error: HorovodInternalError | None = None

    def poll(self) -> bool:
        if all(map(self._horovod.poll, self._handles)):
            self._collect()  # an in-place result may have to be copied back before it is ready
        return not self._handles

    def wait(self) -> list[Tensor]:
        self._collect()
        if self._error:
            raise self._error
        return self._results or []

    def _collect(self) -> None:
        handles, self._handles = self._handles, []
        outputs: list[Tensor] = []
        for handle in handles:
            try:
                with _our_errors():
                    output = self._horovod.synchronize(handle)
                outputs += output if isinstance(output, tuple) else [output]
            except HorovodInternalError as error:
                self._error = error
        if handles and not self._error:
            self._results = self._deliver(outputs)

    def _deliver(self, outputs: list[Tensor]) -> list[Tensor]:
        request = self._request
        results = [
            request.framework.deliver(output.to(tensor.dtype), tensor, request.in_place)
            for output, tensor in zip(outputs, request.tensors)
        ]
        return results + outputs[len(results) :]
