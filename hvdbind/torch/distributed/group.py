"""torch's ProcessGroup over the engine. It takes ranks within the group; the engine's are global.

A group is no process set, since only its members hear of it. Ops match by its name and a count.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.common import job
from hvdbind.common.collectives import Call, Channel, start
from hvdbind.common.process_sets import ProcessSet
from hvdbind.contract import ops
from hvdbind.contract.engine import RESULT_ROWS, UNREGISTERED, Members
from hvdbind.contract.framework import Framework
from hvdbind.torch import dynamo
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.distributed.work import (
    Into,
    Store,
    Work,
    check_received,
    dist,
    fill,
    fill_parts,
    is_part,
)

BACKEND = "hvdbind"
DEVICES = ["cpu", "cuda"]
WORKS_KEPT = 64

_OPS = {
    "SUM": ops.Sum,
    "PREMUL_SUM": ops.Sum,
    "AVG": ops.Average,
    "MIN": ops.Min,
    "MAX": ops.Max,
    "PRODUCT": ops.Product,
}
_ALLGATHER = Call(ops.ALLGATHER, same_shapes=True)
_MESSAGE = Call(ops.SEND, same_shapes=True)

Tensors = Sequence[Tensor]
Lists = Sequence[list[Tensor]]


def _reduction(kind: str, options: Any) -> Call:
    name = options.reduceOp.op.name if options else "SUM"
    if name not in _OPS:
        raise ValueError(f"The hvdbind backend has no ReduceOp.{name}, only {', '.join(_OPS)}.")
    factor = float(options.reduceOp.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0
    return Call(kind, op=_OPS[name], prescale=factor)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, ranks: tuple[int, ...], name: str) -> None:
        if list(ranks) != sorted(ranks):
            raise ValueError(f"The hvdbind backend needs a group's ranks in order, not {ranks}.")
        self._job = job.connected()
        super().__init__(ranks.index(self._job.place.rank), len(ranks))
        self._ranks, self._name, self._description = ranks, name, ""
        self._channels: dict[str, Channel] = {}  # for messages, by their route
        self._kept: deque[Work] = deque(maxlen=WORKS_KEPT)
        self._unfilled: set[Work] = set()

    def _collectives(self) -> Channel:
        """It is made at the first op, by when torch has set the group's name."""
        if "" not in self._channels:
            names = _native.Names(f"group {self._name}, op ", "")
            self._channels.setdefault("", Channel(Members(UNREGISTERED, self._ranks), names))
        return self._channels[""]

    def _between(self, source: int, dest: int, tag: int) -> Channel:
        if source == dest:
            raise ValueError(f"Rank {source} cannot send to itself.")
        route = f"from rank {source} to rank {dest} in group {self._name}, tag {tag}"
        if route not in self._channels:
            names = _native.Names(f"{route}, number ", "")
            self._channels.setdefault(route, Channel.between(source, dest, names))
        return self._channels[route]

    def _start(
        self, call: Call, options: Any, inputs: Tensors, outputs: Tensors,
        store: Store | None = None, framework: Framework = TORCH, channel: Channel | None = None,
    ) -> Work:  # fmt: skip
        """With no `store` the op works in place, which autograd must not see."""
        if job.in_order() is not self._job:
            raise RuntimeError("This group is from before hvd.shutdown(). Make it anew.")
        blocking, data = not getattr(options, "asyncOp", True), [tensor.data for tensor in inputs]
        call = call._replace(process_set=cast(ProcessSet, channel or self._collectives()))
        handle = start(framework, call, data, not store, blocking)
        work = Work(handle, outputs, store)
        if blocking:
            work.wait()
        elif store and call.kind != ops.SEND:
            work.stay_in(self._unfilled)
        return work

    def _fill(
        self, call: Call, options: Any, inputs: Tensors, outputs: Tensors, to_spare: Tensors
    ) -> Work:
        store, adapter = partial(fill, outputs), Into(outputs, to_spare)
        return self._start(call, options, inputs, outputs, store, adapter)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        work = self._start(_reduction(ops.ALLREDUCE, opts), opts, tensors, tensors)
        # DDP's join hands such a work to C++, whose half of it would wait for ever without ours.
        if getattr(opts, "asyncOp", True) and tensors[0].numel() == 1:
            self._kept.append(work)
        return work

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call = Call(ops.BROADCAST, root_rank=self._ranks[opts.rootRank])
        return self._start(call, opts, tensors, tensors)

    def barrier(self, opts: Any = None) -> Work:
        """As with Gloo, the earlier collectives have their results afterwards, awaited or not."""
        earlier = list(self._unfilled)

        def fill_earlier(_: object) -> None:
            for work in earlier:
                work.wait()

        return self._start(Call(ops.BARRIER), opts, [], [], fill_earlier)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = _reduction(ops.REDUCE, opts)._replace(root_rank=self._ranks[opts.rootRank])
        store = partial(fill, tensors if opts.rootRank == self.rank() else [])
        return self._start(call, opts, tensors, tensors, store)

    def allgather(self, outputs: Lists, inputs: Tensors, opts: Any = None) -> Work:
        (parts,), (own,) = outputs, inputs
        if len({part.shape for part in parts}) > 1:
            return self.alltoall(parts, [own] * self.size(), opts)
        rows, store = [torch.atleast_1d(own)], partial(fill_parts, parts)
        return self._start(_ALLGATHER, opts, rows, parts, store)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        rows = list(map(torch.atleast_1d, inputs))
        to_spare = [
            own for own, whole in zip(rows, outputs) if not is_part(own, whole, self.rank())
        ]
        return self._fill(_ALLGATHER, opts, rows, outputs, to_spare)

    def reduce_scatter(self, outputs: Tensors, inputs: Lists, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced(outputs, list(map(torch.stack, inputs)), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        rows = [tensor.reshape(-1) if len(tensor) % self.size() else tensor for tensor in inputs]
        return self._fill(_reduction(ops.REDUCESCATTER, opts), opts, rows, outputs, rows)

    def gather(self, outputs: Lists, inputs: Tensors, opts: Any) -> Work:
        parts, root = outputs[0] if outputs else [], self._ranks[opts.rootRank]
        call, store = Call(ops.GATHER, root_rank=root), partial(fill_parts, parts)
        return self._start(call, opts, [inputs[0][None]], parts, store)

    def scatter(self, outputs: Tensors, inputs: Lists, opts: Any) -> Work:
        rows = [torch.stack(inputs[0])] if opts.rootRank == self.rank() else []
        call = Call(ops.SCATTER, root_rank=self._ranks[opts.rootRank])
        return self._start(call, opts, rows, outputs, partial(fill, outputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int],
        opts: Any = None,
    ) -> Work:  # fmt: skip
        def store(results: list[Tensor]) -> None:
            check_received(received or [len(output) // self.size()] * self.size(), results[1])
            fill([output], results)

        call = Call(ops.ALLTOALL, splits=sent, hints={RESULT_ROWS: len(output)})
        adapter = Into([output], [input])
        return self._start(call, opts, [input], [output], store, adapter)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def store(results: list[Tensor]) -> None:
            check_received(expected, results[1])
            fill(outputs, torch.split(results[0], expected))

        sent, expected = (list(map(torch.numel, side)) for side in (inputs, outputs))
        flat = torch.cat([tensor.reshape(-1) for tensor in inputs])
        call = Call(ops.ALLTOALL, splits=sent, hints={RESULT_ROWS: sum(expected)})
        return self._start(call, opts, [flat], outputs, store)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        channel = self._between(self._job.place.rank, self._ranks[peer], tag)
        return self._start(_MESSAGE, None, tensors, tensors, partial(fill, []), channel=channel)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        channel = self._between(self._ranks[peer], self._job.place.rank, tag)
        return self._start(_MESSAGE, None, tensors, tensors, channel=channel)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("The hvdbind backend must know who sends. Give recv its src.")

    allreduce_coalesced = allreduce

    # torch's own class would ask its backend for the rest, and this one has none below it.

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, DEVICES))


dynamo.leave_alone(*(each for each in vars(ProcessGroup).values() if hasattr(each, "__code__")))
