"""Ordinary data parallelism, and the points at which the other techniques depart from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, Protocol

from torch import Tensor

from hvdbind.torch.buckets import Packed, Packer
from hvdbind.torch.gradients import clip
from hvdbind.torch.parameters import Groups, parameters_of, places_in
from hvdbind.training.rules import GradientRule

Closure = Callable[[], Any]
StateDict = dict[str, Any]
State = dict[Any, Any]  # by parameter, as an optimizer's own is, or else by a name

KEY = "hvdbind"  # in a state_dict. A plain optimizer loads one that has it.


class OwnStep(NamedTuple):
    """A call of the step that the optimizer had before it was wrapped."""

    run: Callable[[Any], Any]  # takes a closure or None
    closure: Closure | None
    groups: Groups
    attributes: Mapping[str, Any]  # of the optimizer
    keywords: Mapping[str, Any]  # of the call


class Bucket(Protocol):
    number: int
    parameters: Sequence[Tensor]
    packer: Packer


class Rounds(Protocol):
    """The reducer that a technique serves."""

    def name(self, part: object) -> str: ...

    def buckets(self) -> list[Sequence[Tensor]]:
        """Their parameters, in an order that is the same on every rank."""


class Technique:
    """Every rank gets every reduced gradient, and takes the whole step."""

    shards_state = False
    differs_by_rank = False  # so that the optimizer has a `consolidate_state_dict`

    def __init__(self, rule: GradientRule) -> None:
        self.rule = rule  # by which the buckets are reduced
        self.rounds: Rounds | None = None  # once it is used in a job

    def name(self, part: object) -> str:
        assert self.rounds
        return self.rounds.name(part)

    # A round of reduction.

    def pack(self, bucket: Bucket, dense: Sequence[Tensor], lent: set[int] | None) -> Packed:
        """For the gradients of `dense`. It changes no state, since the op may go stale."""
        return bucket.packer.pack(dense, lent)

    def check_present(self, ranks: int) -> None:
        """`ranks` have not joined."""

    def finish_round(self, stored: list[Any]) -> None:
        """Collective. It takes what the `store` of each bucket has returned."""

    def complete_gradients(self) -> None:
        """Collective, for code that is about to read all of the reduced gradients."""

    # A step.

    def before_scaled_step(self, groups: Groups, is_fused: bool) -> None:
        """A GradScaler may be about to judge the gradients. It never skips a fused `step`."""

    def begin_step(self, groups: Groups) -> None:
        """Called once for a wrapper and the optimizers within it, as is `end_step`."""

    def end_step(self, groups: Groups) -> None: ...

    def sync_hosts(self, groups: Groups) -> None:
        """Collective. Gives all hosts the same weights, which here they have anyway."""

    def clip(self, groups: Groups, limit: float, scale: Tensor | None) -> Tensor:
        return clip(groups, limit, scale)

    def step(self, own: OwnStep, closure: Closure | None) -> Any:
        return own.run(closure)

    # Its state.

    def before_commit(self) -> None:
        """Collective. Afterwards the state of any rank can stand for that of all."""

    def consolidate(self, optimizer: Any, to: int) -> None:
        """Collective. Afterwards the `state_dict` of the rank `to` stands for all."""
        self.before_commit()

    def check_whole(self, action: str) -> None:
        """Raises if the optimizer's own state is only a part, which would not do for `action`."""

    def added_state(self) -> State | None:
        """What it keeps beside the optimizer's own state. It is not a copy."""
        return None

    def take_added_state(self, state: State) -> None:
        """It may come from a run with another technique, or with none."""

    def read(self, optimizer: Any) -> State | None:
        """For a broadcast or a commit."""
        return self.added_state()

    def write(self, optimizer: Any, state: State | None) -> None:
        self.take_added_state(state or {})

    def state_dict(self, optimizer: Any, own: Callable[[], StateDict]) -> StateDict:
        if (state := self.added_state()) is None:
            return own()
        places = places_in(optimizer.param_groups)
        return {**own(), KEY: {places.get(key, key): value for key, value in state.items()}}

    def load_state_dict(self, optimizer: Any, own: Callable[[Any], Any], given: Any) -> Any:
        if self.added_state() is None:
            return own(given)
        result = own({key: value for key, value in given.items() if key != KEY})
        parameters = dict(enumerate(parameters_of(optimizer.param_groups)))
        state = {parameters.get(key, key): value for key, value in given.get(KEY, {}).items()}
        self.take_added_state(state)
        return result
