"""The collectives of a ProcessGroup, each as one op of the engine's."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from hvdbind.common.collectives import Call
from hvdbind.contract import ops
from hvdbind.contract.engine import RESULT_ROWS
from hvdbind.contract.framework import Framework
from hvdbind.torch import dynamo, sparse
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.distributed.group import Group, Tensors
from hvdbind.torch.distributed.outputs import (
    Into,
    as_cargo,
    check_received,
    fill,
    fill_parts,
    flat,
    is_part,
)
from hvdbind.torch.distributed.streams import wait_for_cards
from hvdbind.torch.distributed.work import Batch, Finish, Work, c10d

Lists = Sequence[list[Tensor]]

_OPS = {"SUM": ops.Sum, "AVG": ops.Average, "MIN": ops.Min, "MAX": ops.Max, "PRODUCT": ops.Product}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_ALLGATHER = Call(ops.ALLGATHER, same_shapes=True)


def _op_name(options: Any) -> str:
    return str(options.reduceOp.op.name) if options else "SUM"


class Collectives(Group):
    def _reduce(
        self, call: Call, options: Any, inputs: Tensors, outputs: Tensors, finish: Finish,
        framework: Framework = TORCH,
    ) -> Work:  # fmt: skip
        """The inputs are flat. An allreduce works in place on them, where the engine has its op."""
        name = _op_name(options)
        if name in _BITWISE:
            return self._reduce_bits(call.kind, options, inputs, outputs, finish)
        in_place = call.kind == ops.ALLREDUCE and name != "PREMUL_SUM"
        if name == "PREMUL_SUM":  # whose factor may differ by rank
            name, inputs = "SUM", [each * options.reduceOp.__getstate__()[1] for each in inputs]
        call = call._replace(op=_OPS[name])
        return self._start(call, options, inputs, outputs, finish, framework, in_place)

    def _reduce_bits(
        self, kind: str, options: Any, inputs: Tensors, outputs: Tensors, finish: Finish
    ) -> Work:
        """These are for flags and masks, so each rank simply takes all of them."""
        name, member = _op_name(options), self._order.index(self._rank)

        def combine(results: list[Tensor]) -> None:
            totals = [reduce(_BITWISE[name], each.tensor_split(self._size)) for each in results]
            if kind == ops.REDUCESCATTER:
                totals = [total.tensor_split(self._size)[member] for total in totals]
            finish(totals)

        are_whole = not any(each.is_floating_point() or each.is_complex() for each in inputs)
        self._require(are_whole, f"ReduceOp.{name} takes integers or bools.")
        call = _ALLGATHER._replace(structure=f"{kind} with {name}")
        return self._start(call, options, inputs, outputs, combine)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors  # as DDP's join has it
        if tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        inputs = list(map(flat, tensors))
        work = self._reduce(Call(ops.ALLREDUCE), opts, inputs, tensors, partial(fill, tensors))
        if getattr(opts, "asyncOp", True) and tensors[0].numel() == 1:
            self._kept.append(work)  # DDP's join hands such a work to C++
        return work

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        def finish(results: list[Tensor]) -> None:
            with torch.no_grad():
                tensor.copy_(sparse.sum_of(results).coalesce())

        self._require(_op_name(opts) == "SUM", "Sparse tensors take only ReduceOp.SUM.")
        return self._start(Call(ops.ALLGATHER), opts, sparse.entries_of(tensor), [tensor], finish)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = Call(ops.REDUCE, root_rank=self.ranks[opts.rootRank])
        finish = partial(fill, tensors if opts.rootRank == self._rank else [])
        return self._reduce(call, opts, list(map(flat, tensors)), tensors, finish)

    def reduce_scatter(self, outputs: Tensors, inputs: Lists, opts: Any = None) -> Work:
        """Shorter parts are padded to the longest."""
        (output,), parts = outputs, self._in_engine_order(list(map(flat, inputs[0])))
        length, call = len(flat(inputs[0][self._rank])), Call(ops.REDUCESCATTER)
        if len(set(lengths := list(map(len, parts)))) > 1:
            call = call._replace(structure=f"parts of {lengths} elements")
        padded = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True).view(-1)
        return self._reduce(
            call, opts, [padded], outputs, lambda r: fill([output], [r[0][:length]])
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        self._check_wholes(inputs, outputs)
        wholes = list(map(flat, inputs))
        if not self._is_ascending:
            wholes = [each.view(self._size, -1)[self._order].view(-1) for each in wholes]
        call, finish = Call(ops.REDUCESCATTER), partial(fill, outputs)
        return self._reduce(call, opts, wholes, outputs, finish, Into(outputs, wholes))

    def _check_wholes(self, wholes: Tensors, parts: Tensors) -> None:
        for whole, part in zip(wholes, parts):
            self._require(
                whole.numel() == self._size * part.numel(),
                f"A tensor of {whole.numel()} elements does not hold one of {part.numel()} for "
                f"each of {self._size} ranks.",
            )

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call = Call(ops.BROADCAST, root_rank=self.ranks[opts.rootRank])
        return self._start(call, opts, list(map(as_cargo, tensors)), tensors, in_place=True)

    def barrier(self, opts: Any = None) -> Any:
        """As with Gloo, the earlier collectives have their results afterwards, awaited or not."""
        if self.is_late():
            return Batch([])  # the others have passed it long ago
        earlier = list(self._unfinished)

        def finish(_: object) -> None:
            Batch(earlier).wait()
            wait_for_cards()

        return self._start(Call(ops.BARRIER), opts, [], [], finish)

    def monitored_barrier(self, timeout: timedelta | None, wait_all_ranks: bool = False) -> None:
        """Only the first rank's clock counts. Its error names all that are missing."""
        options = c10d.BarrierOptions()
        if timeout and not self._rank:
            options.timeout = timeout
        self.barrier(options).wait()

    def allgather(self, outputs: Lists, inputs: Tensors, opts: Any = None) -> Work:
        (parts,), (own,) = outputs, inputs
        if len({part.numel() for part in parts}) > 1:
            return self.alltoall(parts, [own] * self._size, opts)
        finish = partial(fill_parts, self._in_engine_order(parts))
        return self._start(_ALLGATHER, opts, [as_cargo(own)], parts, finish)

    def allgather_coalesced(self, outputs: Lists, inputs: Tensors, opts: Any = None) -> Work:
        """`outputs` has a list for each rank."""
        columns = list(zip(*self._in_engine_order(outputs)))

        def finish(results: list[Tensor]) -> None:
            for parts, result in zip(columns, results):
                fill_parts(parts, [result])

        every_output = [output for own in outputs for output in own]
        return self._start(_ALLGATHER, opts, list(map(as_cargo, inputs)), every_output, finish)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        self._check_wholes(outputs, inputs)
        parts = list(map(as_cargo, inputs))
        if not self._is_ascending:
            return self._start(
                _ALLGATHER, opts, parts, outputs, partial(self._fill_wholes, outputs)
            )
        to_spare = [
            own for own, whole in zip(parts, outputs) if not is_part(own, whole, self._rank)
        ]
        adapter = Into(outputs, to_spare)
        return self._start(_ALLGATHER, opts, parts, outputs, partial(fill, outputs), adapter)

    def _fill_wholes(self, outputs: Tensors, results: Tensors) -> None:
        """From results whose parts are in the engine's order."""
        places = sorted(range(self._size), key=self._order.__getitem__)
        fill(outputs, [result.view(self._size, -1)[places] for result in results[: len(outputs)]])

    def gather(self, outputs: Lists, inputs: Tensors, opts: Any) -> Work:
        parts = outputs[0] if opts.rootRank == self._rank else []
        finish = partial(fill_parts, parts and self._in_engine_order(parts))
        return self._gather(inputs[0], opts, parts, finish)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        outputs = [output] if opts.rootRank == self._rank else []
        self._check_wholes(outputs, [input])
        return self._gather(input, opts, outputs, partial(self._fill_wholes, outputs))

    def _gather(self, own: Tensor, opts: Any, outputs: Tensors, finish: Finish) -> Work:
        """As one row, whose length the ranks must agree on."""
        call = Call(ops.GATHER, root_rank=self.ranks[opts.rootRank])
        return self._start(call, opts, [as_cargo(own)[None]], outputs, finish)

    def scatter(self, outputs: Tensors, inputs: Lists, opts: Any) -> Work:
        call, rows = Call(ops.SCATTER, root_rank=self.ranks[opts.rootRank]), []
        if opts.rootRank == self._rank:
            parts = self._in_engine_order(list(map(as_cargo, inputs[0])))
            call, rows = call._replace(splits=list(map(len, parts))), [torch.cat(parts)]
        return self._start(call, opts, rows, outputs, partial(fill, outputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int],
        opts: Any = None,
    ) -> Work:  # fmt: skip
        received, sent = self._splits(output, received), self._splits(input, sent)
        if not self._is_ascending:
            return self.alltoall(output.data.split(received), input.data.split(sent), opts, output)
        expected, splits = (
            [rows * whole.shape[1:].numel() for rows in counts]
            for whole, counts in [(output, received), (input, sent)]
        )

        def finish(results: list[Tensor]) -> None:
            check_received(expected, results[1])
            fill([output], results)

        call = Call(ops.ALLTOALL, splits=splits, hints={RESULT_ROWS: output.numel()})
        return self._start(call, opts, [as_cargo(input)], [output], finish, Into([output], [input]))

    def _splits(self, tensor: Tensor, given: Sequence[int]) -> list[int]:
        rows = len(tensor) if tensor.dim() else -1
        splits = list(given) or [rows // self._size] * self._size
        self._require(
            len(splits) == self._size and sum(splits) == rows and min(splits) >= 0,
            f"A tensor of shape {list(tensor.shape)} cannot be split among {self._size} ranks "
            f"{f'as {list(given)}' if given else 'evenly'} along its first dimension.",
        )
        return splits

    def alltoall(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None, whole: Tensor | None = None
    ) -> Work:
        """`whole` is the work's result, if the outputs are its parts."""
        targets, parts = self._in_engine_order(outputs), self._in_engine_order(inputs)
        sent, expected = (list(map(torch.numel, side)) for side in (parts, targets))

        def finish(results: list[Tensor]) -> None:
            check_received(expected, results[1])
            fill(targets, results[0].split(expected))

        call = Call(ops.ALLTOALL, splits=sent, hints={RESULT_ROWS: sum(expected)})
        cargo = torch.cat(list(map(as_cargo, parts)))
        return self._start(call, opts, [cargo], outputs if whole is None else [whole], finish)


dynamo.leave_alone(*(each for name, each in vars(Collectives).items() if name[0] != "_"))

# The same under the names of torch's other calls, and of its earlier versions.
for _alias, _method in {
    "allreduce_coalesced": "allreduce",
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}.items():
    setattr(Collectives, _alias, getattr(Collectives, _method))
