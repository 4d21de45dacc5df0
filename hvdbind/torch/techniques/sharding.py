"""`shard_state` for torch's optimizer. Its rule is in training/sharding.py.

During its own step, the optimizer's groups show only this rank's pieces of the parameters. Reduced
gradients wait beside the parameters, whose `.grad` stays the rank's own until some code needs them
all. Where whole parameters are dealt out the shares are uneven, so gradients are reduced as usual.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import job, validation
from hvdbind.common.collectives import Call, run, start
from hvdbind.common.process_sets import global_process_set, own_members
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, REDUCESCATTER, Sum
from hvdbind.torch import gradients
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import Packed, is_cast
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.parameters import Groups, parameters_of, places_in
from hvdbind.torch.techniques import separable
from hvdbind.torch.techniques.plain import Bucket, Closure, OwnStep, State, StateDict, Technique
from hvdbind.torch.techniques.shares import Part, Shares, all_of
from hvdbind.training import sharding
from hvdbind.training.rules import GradientRule
from hvdbind.training.sharding import NOTHING, Span

NOT_CONSOLIDATED = (
    "With shard_state, this rank has only its share of the optimizer's state. Call "
    "optimizer.consolidate_state_dict() on every rank, and then optimizer.state_dict() on rank 0 "
    "before the next step."
)


class _Run(NamedTuple):
    """Parameters of one bucket, dtype and device, in the order of their elements' owners."""

    parameters: list[Tensor]
    spans: list[Span]  # this rank's


class _Reduced(NamedTuple):
    """This rank's share of a run's gradients."""

    flat: Tensor
    dense: set[Tensor]  # the parameters that have one on some rank


class _Piece(NamedTuple):
    parameter: Tensor
    weights: Tensor  # the parameter itself, if this rank owns all of it
    grad: Tensor | None


class Sharding(Technique):
    shards_state = differs_by_rank = True

    def __init__(self, rule: GradientRule, by_element: bool) -> None:
        sharding.check_rule(rule)
        super().__init__(rule._replace(sparse_as_dense=rule.sparse_as_dense or by_element))
        self.shares = Shares(by_element)
        self._scatters = by_element and is_cast(rule.compression)
        self._reduced: dict[Tensor, _Reduced] = {}  # by the first parameter of each run
        self._whole: State | None = None  # from a load or a consolidation until the next step
        self._origin = ""  # of the state that was cut, on which the ranks must agree

    # Who owns what.

    def _runs(self) -> list[_Run]:
        if not (self.rounds and job.running and self.rule.is_shared()):
            return []
        place, runs = job.current().place, []
        loads = [0] * place.size
        for parameters in (each for bucket in self.rounds.buckets() for each in _alike(bucket)):
            lengths = tuple(map(Tensor.numel, parameters))
            if self.shares.by_element:
                runs.append(_Run(parameters, sharding.even_spans(lengths, place.rank, place.size)))
                continue
            owners = dict(zip(parameters, sharding.whole_owners(lengths, loads)))
            parameters.sort(key=owners.__getitem__)
            spans = [all_of(p) if owners[p] == place.rank else NOTHING for p in parameters]
            runs.append(_Run(parameters, spans))
        return runs

    def spans(self) -> dict[Tensor, Span]:
        """This rank's elements of each parameter that is sharded so far."""
        return _spans_of(self._runs())

    # The gradients.

    def pack(self, bucket: Bucket, dense: Sequence[Tensor], lent: set[int] | None) -> Packed:
        if not self._scatters:
            return super().pack(bucket, dense, lent)

        def store(results: list[Tensor]) -> dict[Tensor, _Reduced]:
            firsts, used = (each[0] for each in _alike(bucket.parameters)), set(dense)
            return {p: _Reduced(flat.to(p.dtype), used) for p, flat in zip(firsts, results)}

        return bucket.packer.flatten(bucket.parameters)._replace(store=store, kind=REDUCESCATTER)

    def check_present(self, ranks: int) -> None:
        sharding.check_all_present(ranks, job.current().place.size)

    def finish_round(self, stored: list[Any]) -> None:
        self._reduced = {
            first: each for bucket in stored if bucket for first, each in bucket.items()
        }

    @torch.no_grad()
    def complete_gradients(self) -> None:
        if not self._reduced:
            return
        reduced, self._reduced = self._reduced, {}
        runs = [each.parameters for each in self._runs() if each.parameters[0] in reduced]
        flats = (reduced[parameters[0]].flat for parameters in runs)
        for parameters, grads in zip(runs, self._gather("whole", flats, runs)):
            for parameter, grad in zip(parameters, grads):
                if parameter in reduced[parameters[0]].dense:
                    gradients.store_dense(parameter, grad)

    def _gather(
        self, subject: str, shares: Iterable[Tensor], runs: list[list[Tensor]]
    ) -> Iterator[list[Tensor]]:
        """The values of each run. One is on its way while the last is used, and no more are."""
        handles = (
            start(TORCH, Call(ALLGATHER, self.name(f"{subject}.{number}")), [share])
            for number, share in enumerate(shares)
        )
        following = next(handles, None)
        for parameters in runs:
            assert following
            current, following = following, next(handles, None)
            values = current.wait()[0].split([parameter.numel() for parameter in parameters])
            yield [each.view(parameter.shape) for each, parameter in zip(values, parameters)]

    def clip(self, groups: Groups, limit: float, scale: Tensor | None) -> Tensor:
        def over_all_ranks(norm: Tensor) -> Tensor:
            call = Call(ALLREDUCE, self.name("norm"), op=Sum)
            squares: Tensor = run(TORCH, call, [norm.double().square()])[0]
            return squares.sqrt().to(norm.dtype)

        if not self._reduced:
            return super().clip(groups, limit, scale)
        flats = [each.flat for each in self._reduced.values()]
        return gradients.clip_values(flats, limit, scale, over_all_ranks)

    # The step.

    @eager_only
    def step(self, own: OwnStep, closure: Closure | None) -> Any:
        if not (self.rounds and self.rule.is_shared()):
            self._cut(own.attributes["state"], {p: all_of(p) for p in parameters_of(own.groups)})
            return own.run(closure)
        separable.refuse_hooks(own.attributes)
        with torch.enable_grad():
            loss = closure() if closure else None  # while the groups still show every parameter
        runs, state = self._runs(), own.attributes["state"]
        self._cut(state, spans := _spans_of(runs))
        add_up = partial(self.rule.add_up, TORCH, self.name("origin"))
        sharding.check_same_origin(self._origin, add_up, job.current().place.size)
        moving = [each for each in runs if any(map(_may_move, each.parameters))]
        pieces = [self._pieces(each) for each in moving]
        spent, self._reduced = self._reduced, {}
        with _showing_only([piece for each in pieces for piece in each], spans, own.groups, state):
            result = own.run(None)
        self._gather_weights([each.parameters for each in moving], pieces, spent)
        return loss if closure else result

    @torch.no_grad()
    def _gather_weights(
        self, runs: list[list[Tensor]], pieces: list[list[_Piece]], spent: dict[Tensor, _Reduced]
    ) -> None:
        """A share takes the memory of its `spent` gradients, since new pages are slow to get."""

        def share(first: Tensor, own: list[_Piece]) -> Tensor:
            weights = [first.new_empty(0), *(piece.weights.reshape(-1) for piece in own)]
            return torch.cat(weights, out=spent[first].flat if first in spent else None)

        shares = (share(parameters[0], own) for parameters, own in zip(runs, pieces))
        stepped = {piece.weights for own in pieces for piece in own}
        for parameters, weights in zip(runs, self._gather("weights", shares, runs)):
            if others := {p: new for p, new in zip(parameters, weights) if p not in stepped}:
                torch._foreach_copy_(list(others), list(others.values()))

    def _cut(self, state: State, spans: Mapping[Tensor, Span]) -> None:
        if not self.shares.is_cut:
            self._origin = _describe(state)
        self.shares.cut(state, spans)
        self._whole = None

    def _pieces(self, each: _Run) -> list[_Piece]:
        reduced, offset, pieces = self._reduced.get(each.parameters[0]), 0, []
        for parameter, span in zip(*each):
            if not span.length:
                continue
            is_whole, grad = span == all_of(parameter), parameter.grad
            if reduced:
                grad = reduced.flat[offset : offset + span.length]
                grad = _laid_out_like(parameter, grad) if is_whole else grad
                grad = grad if parameter in reduced.dense else None
            elif grad is not None and not is_whole:
                grad = _slice(grad, span)
            weights = parameter if is_whole else _slice(parameter, span)
            pieces.append(_Piece(parameter, weights, grad))
            offset += span.length
        return pieces

    # The state.

    def consolidate(self, optimizer: Any, to: int) -> None:
        if self.shares.is_cut and self.rounds and self.rule.is_shared():
            root = validation.parse_root(to, own_members(global_process_set))
            parameters = [parameter for bucket in self.rounds.buckets() for parameter in bucket]
            if (gathered := self.shares.gather(optimizer.state, parameters, root)) is not None:
                self._whole = {**optimizer.state, **gathered}

    def _whole_state(self, optimizer: Any) -> State | None:
        return dict(optimizer.state) if self.shares.is_whole else self._whole

    def check_whole(self, action: str) -> None:
        if not self.shares.is_whole:
            raise RuntimeError(
                "With shard_state, this optimizer has only one rank's share of its state, so it "
                f"cannot {action}. Call consolidate_state_dict(), and load its state_dict() into "
                "a plain optimizer."
            )

    def read(self, optimizer: Any) -> State | None:
        """The whole state. Where this rank lacks it, the others keep their own shares."""
        if (whole := self._whole_state(optimizer)) is None:
            return None
        return {"whole": whole, "origin": self._origin if self.shares.is_cut else _describe(whole)}

    def write(self, optimizer: Any, state: State | None) -> None:
        if state and "whole" in state:
            places = places_in(optimizer.param_groups)
            whole = {places.get(key, key): each for key, each in state["whole"].items()}
            groups = [
                {**g, "params": [*map(places.get, g["params"])]} for g in optimizer.param_groups
            ]
            optimizer.load_state_dict({"state": whole, "param_groups": groups})
            self._origin = state["origin"]

    def state_dict(self, optimizer: Any, own: Callable[[], StateDict]) -> StateDict:
        if (whole := self._whole_state(optimizer)) is None:
            raise RuntimeError(NOT_CONSOLIDATED)
        share, optimizer.state = optimizer.state, whole
        try:
            return own()
        finally:
            optimizer.state = share

    def load_state_dict(self, optimizer: Any, own: Callable[[Any], Any], given: Any) -> Any:
        """It is cut first, since torch would move all of it to the parameters' devices."""
        saved = [group["params"] for group in given["param_groups"]]
        if list(map(len, saved)) != [len(group["params"]) for group in optimizer.param_groups]:
            return own(given)  # which says what is wrong
        keys = dict(zip(parameters_of(optimizer.param_groups), (k for each in saved for k in each)))
        parameters = {key: parameter for parameter, key in keys.items()}
        whole = {parameters.get(key, key): each for key, each in given["state"].items()}
        spans = self.spans()
        parts = {p: [Part(all_of(p), whole[p])] for p in keys if p in whole}
        share = self.shares.select(parts, spans)
        rest = {key: each for key, each in given["state"].items() if key not in parameters}
        result = own({**given, "state": {**rest, **{keys[p]: each for p, each in share.items()}}})
        self.shares.hold(spans)
        self._whole, self._origin = whole, _describe(whole)
        return result

    def take_parts(self, optimizer: Any, parts: Mapping[Tensor, list[Part]]) -> None:
        """For a return to a commit, which may be that of a job with another size."""
        share = self.shares.select(parts, spans := self.spans())
        for parameter in parameters_of(optimizer.param_groups):
            optimizer.state.pop(parameter, None)
        optimizer.state.update(share)
        self.shares.hold(spans)
        self._whole, self._origin = None, ""


def _alike(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
    return list(kinds.values())


def _spans_of(runs: list[_Run]) -> dict[Tensor, Span]:
    return {parameter: span for each in runs for parameter, span in zip(*each)}


def _may_move(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _slice(tensor: Tensor, span: Span) -> Tensor:
    return tensor.detach().reshape(-1)[span.start : span.stop]


def _laid_out_like(parameter: Tensor, flat: Tensor) -> Tensor:
    values = flat.view(parameter.shape)
    return values if parameter.is_contiguous() else torch.empty_like(parameter).copy_(values)


def _describe(state: State) -> str:
    states = [each for key, each in state.items() if isinstance(key, Tensor) and each]
    if not states:
        return "no state"
    step = max(float(each.get("step", 0)) for each in states)
    return f"the state of {len(states)} parameters at step {step:g}"


@contextmanager
def _showing_only(
    pieces: list[_Piece], sharded: Mapping[Tensor, Span], groups: Groups, state: State
) -> Iterator[None]:
    """Within it, the optimizer has the pieces in place of the parameters that are `sharded`."""
    lists, grads = [group["params"] for group in groups], [each.weights.grad for each in pieces]
    shown = {piece.parameter: piece.weights for piece in pieces}
    for group in groups:
        group["params"] = [
            shown.get(p, p) for p in group["params"] if p in shown or p not in sharded
        ]
    for parameter, weights, grad in pieces:
        weights.grad = grad
        _rekey(state, parameter, weights)
    try:
        yield
    finally:
        for group, parameters in zip(groups, lists):
            group["params"] = parameters
        for (parameter, weights, _), grad in zip(pieces, grads):
            weights.grad = grad
            _rekey(state, weights, parameter)


def _rekey(state: State, old: Tensor, new: Tensor) -> None:
    if old is not new and old in state:
        state[new] = state.pop(old)
