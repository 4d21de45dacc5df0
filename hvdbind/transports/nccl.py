"""NCCL through torch.distributed, for CUDA tensors. The default process group is left alone."""

from __future__ import annotations

import ctypes
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdbind.contract import settings
from hvdbind.contract.ops import FLOATS, Average, Sum
from hvdbind.contract.transport import Reduction, Transport, Turn

dist: Any = torch.distributed

YEAR_SECONDS = 365 * 24 * 3600
ENDPOINT_BYTES = 64


class Ticket:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._device = tensors, tensors[0].device
        self.card, self._stream = _card(self._device)
        self._latest = torch.cuda.current_stream(self._device).record_event()

    @contextmanager
    def stream(self) -> Iterator[None]:
        self._stream.wait_event(self._latest)
        for tensor in self._tensors:
            tensor.record_stream(self._stream)  # or its memory could be reused under us
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
        self._latest = self._stream.record_event()

    def hand_back(self, results: Sequence[Tensor]) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._latest)
        for result in results:
            if result.is_cuda:
                result.record_stream(stream)


@cache
def _card(device: torch.device) -> tuple[str, Any]:
    """Its name, by which NCCL too would tell it apart, and our stream on it."""
    # Older torch has no uuid. All cards then look alike, and are staged.
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", "")
    return f"{uuid} {settings.nccl_host()}", torch.cuda.Stream(device)


class Nccl:
    def __init__(self, transport: Transport, rank: int) -> None:
        self._transport, self._rank = transport, rank
        self._teams: dict[object, Team] = {}

    def ticket(self, tensors: Sequence[Tensor]) -> Ticket | None:
        on_one_card = len({tensor.device for tensor in tensors}) == 1
        return Ticket(tensors) if on_one_card and _is_available() else None

    def can_reduce(self, how: Reduction) -> bool:
        """NCCL's other reductions differ from ours in NaNs, overflow or rounding."""
        dtype, op, *factors = how
        if dtype in FLOATS:
            return op in (Sum, Average)
        return dtype in ("int32", "int64") and op == Sum and factors == [1, 1, 1]

    def team(self, turn: Turn, cards: tuple[str, ...]) -> Team:
        ranks = turn[0]
        if (ranks, cards) not in self._teams:
            me = ranks.index(self._rank)
            group = _new_group(self._store(turn, leading=me == 0), me, len(ranks))
            self._teams[ranks, cards] = Team(group, me)
        return self._teams[ranks, cards]

    def _store(self, turn: Turn, leading: bool) -> Any:
        """The first member listens, and tells the others where over the host transport."""
        endpoint, options = ctypes.create_string_buffer(ENDPOINT_BYTES), {}
        if leading:
            door = socket.create_server((self._transport.address, 0))
            endpoint.value = "{}:{}".format(*door.getsockname()).encode()
            options = {"is_master": True, "master_listen_fd": door.detach()}
        at = ctypes.addressof(endpoint)
        self._transport.broadcast(turn, [(at, at, ENDPOINT_BYTES)], 0)
        address, port = endpoint.value.decode().split(":")
        timeout = timedelta(seconds=settings.link_seconds())
        return dist.TCPStore(address, int(port), timeout=timeout, wait_for_workers=False, **options)


def _is_available() -> bool:
    return bool(dist.is_available() and dist.is_nccl_available())


def _new_group(store: Any, rank: int, size: int) -> Any:
    """At the timeout torch ends the process, so no stream goes on with partial data."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=min(settings.stall_limits().shutdown, YEAR_SECONDS))
    return dist.ProcessGroupNCCL(store, rank, size, options)


class Team:
    """NCCL's `wait` holds up the current stream, not the host."""

    def __init__(self, group: Any, me: int) -> None:
        self._group, self._me = group, me

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> list[Tensor]:
        before, after = _factors(how)
        fused = _scale(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]), before)
        if fused.numel():
            self._group.allreduce([fused]).wait()
        parts = _scale(fused, after).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).detach() for part, tensor in zip(parts, tensors)]

    def broadcast(self, tensor: Tensor, root_index: int) -> Tensor:
        return self._spread(_copy(tensor), root_index)

    def allgather(self, tensor: Tensor, rows: Sequence[int]) -> Tensor:
        gathered = tensor.new_empty((sum(rows), *tensor.shape[1:]))
        parts = gathered.split(list(rows))
        parts[self._me].copy_(tensor.detach())
        for member, part in enumerate(parts):
            self._spread(part, member)
        return gathered

    def reducescatter(self, tensor: Tensor, rows: Sequence[int], how: Reduction) -> Tensor:
        before, after = _factors(how)
        parts = _scale(_copy(tensor), before).split(list(rows))
        for member, part in enumerate(parts):
            if part.numel():
                self._group.reduce([part], _rooted(dist.ReduceOptions(), member)).wait()
        return _scale(parts[self._me].clone(), after)

    def alltoall(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = tensor.new_empty((sum(received), *tensor.shape[1:]))
        if width := tensor.shape[1:].numel() * tensor.element_size():
            incoming, outgoing = ([count * width for count in rows] for rows in (received, sent))
            source = _bytes(_copy(tensor[: sum(sent)]))
            options = dist.AllToAllOptions()
            self._group.alltoall_base(_bytes(result), source, incoming, outgoing, options).wait()
        return result

    def _spread(self, tensor: Tensor, root_index: int) -> Tensor:
        if tensor.numel():
            options = _rooted(dist.BroadcastOptions(), root_index)
            self._group.broadcast([_bytes(tensor)], options).wait()
        return tensor


def _factors(how: Reduction) -> tuple[float, float]:
    """Before and after the sum. NCCL adds halves as halves, so an average needs headroom."""
    dtype, _, prescale, postscale, divisor = how
    headroom = 1 << (divisor - 1).bit_length() if dtype == "float16" else 1
    return prescale / headroom, postscale * headroom / divisor


def _scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _rooted(options: Any, root_index: int) -> Any:
    options.rootRank = root_index
    return options
