"""Cuts a rank's share out of an optimizer's state, and puts shares together again.

A share lies in `optimizer.state` under its parameter. That of a whole parameter has its usual form,
and that of some elements has tensors of one dimension.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hvdbind.common import job
from hvdbind.common.process_sets import global_process_set
from hvdbind.torch.parameters import shape_of
from hvdbind.torch.snapshots import LiveTensors
from hvdbind.torch.techniques.plain import State
from hvdbind.torch.techniques.separable import SCALARS
from hvdbind.training.sharding import NOTHING, Span

_OUTDATED = (
    "This optimizer's state was sharded {}, so the ranks may lack parts of it. Keep the optimizer "
    "in a TorchState. Or save a consolidated state_dict beforehand, and load that now."
)


class Part(NamedTuple):
    """The state of some elements of one parameter."""

    span: Span
    state: dict[str, Any]


def all_of(parameter: Tensor) -> Span:
    return Span(0, parameter.numel())


class Shares:
    """Knows which elements of each parameter an optimizer's `state` is for."""

    def __init__(self, by_element: bool) -> None:
        self.by_element = by_element
        self._held: dict[Tensor, Span] = {}  # a parameter that is not here has all of its state
        self._job: job.Job | None = None  # in which the others have the rest

    @property
    def is_cut(self) -> bool:
        return bool(self._held)

    @property
    def is_whole(self) -> bool:
        return all(span == all_of(parameter) for parameter, span in self._held.items())

    def parts(self, state: State, parameters: Iterable[Tensor]) -> dict[Tensor, Part]:
        """Not copies."""
        return {p: Part(self._held.get(p, all_of(p)), state[p]) for p in parameters if state.get(p)}

    def cut(self, state: State, spans: Mapping[Tensor, Span]) -> None:
        """Drops all but the state of those elements."""
        if self._job is not job.running and not self.is_whole:
            raise RuntimeError(_OUTDATED.format("before the job was formed anew"))
        self._job = job.running
        for parameter, span in spans.items() if spans != self._held else ():
            held = self._held.get(parameter, all_of(parameter))
            if span.within(held) != span:
                raise RuntimeError(_OUTDATED.format("when it had other groups of parameters"))
            if span != held and (own := state.pop(parameter, None)) and span != NOTHING:
                state[parameter] = self.assemble(parameter, [Part(held, own)], span)
            self._held[parameter] = span

    def select(self, parts: Mapping[Tensor, list[Part]], spans: Mapping[Tensor, Span]) -> State:
        """The state of those elements, and all that of any other parameter."""
        wanted = {parameter: spans.get(parameter, all_of(parameter)) for parameter in parts}
        return {p: self.assemble(p, parts[p], span) for p, span in wanted.items() if span.length}

    def hold(self, spans: Mapping[Tensor, Span]) -> None:
        """For when the state has been replaced with what `select` gave."""
        self._held, self._job = dict(spans), job.running

    def assemble(self, parameter: Tensor, parts: list[Part], wanted: Span) -> dict[str, Any]:
        """The state of the `wanted` elements, which `parts` must have between them."""
        parts = sorted((p for p in parts if p.span.within(wanted).length), key=lambda p: p.span)
        if not self.by_element:
            return parts[0].state

        def join(name: str, first: Any) -> Any:
            if name in SCALARS or not isinstance(first, Tensor):
                return first.clone() if isinstance(first, Tensor) else first
            flat = torch.cat([_elements(parameter, part, name, wanted) for part in parts])
            if wanted != all_of(parameter):
                return flat
            # A fused step needs the parameter's own layout.
            whole = torch.empty_like(parameter, dtype=flat.dtype, device=flat.device)
            return whole.copy_(flat.view(parameter.shape))

        return {name: join(name, first) for name, first in parts[0].state.items()}

    def gather(self, state: State, parameters: list[Tensor], to: int) -> State | None:
        """Collective. Only the rank `to` gets the whole, and it keeps that in host memory."""
        place, parts = job.current().place, self.parts(state, parameters)
        own = [(i, *map(_on_host, parts[p])) for i, p in enumerate(parameters) if p in parts]
        found: dict[Tensor, list[Part]] = {}
        for sender in range(place.size):
            share = LiveTensors({}).share(own, sender, "optimizer.share", global_process_set)
            for index, *part in share if place.rank == to else ():
                found.setdefault(parameters[index], []).append(Part(*part))
        return self.select(found, {}) if place.rank == to else None


def _elements(parameter: Tensor, part: Part, name: str, wanted: Span) -> Tensor:
    values: Tensor = part.state[name]
    if values.numel() != part.span.length:
        raise ValueError(
            f"The loaded {name} has the shape {shape_of(values)}, and its parameter "
            f"{shape_of(parameter)}. Load the state of the same model, with the same groups."
        )
    start, stop = part.span.within(wanted)
    return values.reshape(-1)[start - part.span.start : stop - part.span.start]


def _on_host(value: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, value)
