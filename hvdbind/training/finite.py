"""The check for gradients that hold a NaN or an infinity, in every framework.

Each rank looks at its own gradients before they are reduced, since afterwards all ranks have the
value. A step's status counts the ranks that have found one. Only if there is any do the ranks make
more ops, to learn where. Those are sums, so that they work while some rank has joined.
"""

from __future__ import annotations

import gc
import logging
import socket
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract.errors import NOT_FINITE
from hvdbind.contract.ops import COMPLEX, FLOATS, ITEM_BYTES
from hvdbind.status import posting
from hvdbind.status.verdict import as_text, spans
from hvdbind.training.replicas import AddUp, Step

WARN, ERROR, SKIP, OFF = "warn", "error", "skip", "off"

# Of Keras, TF1, optax, Flax, jmp and MXNet. torch's optimizer can tell for itself.
_LOSS_SCALERS = {
    *("LossScaleOptimizer", "LossScaleOptimizerV3", "MixedPrecisionLossScaleOptimizer"),
    *("ApplyIfFiniteState", "DynamicScale", "DynamicLossScale", "LossScaler"),
}

_log = logging.getLogger("hvdbind")


class Suspects(NamedTuple):
    """A rank's own gradients that are not finite."""

    names: Sequence[str] = ()
    age: int = 0  # in steps, where the framework runs behind the program


class Finding(NamedTuple):
    text: str
    age: int
    reporter: int


def positions_not_finite(arrays: Iterable[tuple[str, int, int]]) -> list[int]:
    """Takes the dtype, the address and the number of elements of each, in host memory."""
    members = [
        (dtype, address, count * ITEM_BYTES[dtype])
        if dtype in FLOATS or dtype in COMPLEX
        else ("uint8", 0, 0)
        for dtype, address, count in arrays
    ]
    return _native.Bucket(members).inspect().not_finite


def has_loss_scaler() -> bool:
    """Whether the program has one anywhere, since a tape or a jitted step does not show its own."""
    gc.collect()  # so that the answer does not depend on when each rank last did
    return not _LOSS_SCALERS.isdisjoint(kind.__name__ for kind in set(map(type, gc.get_objects())))


def refuse_skipping(subject: str, remedy: str) -> None:
    if settings.check_finite() == SKIP:
        raise ValueError(
            f"{subject} cannot leave a step out, as {settings.CHECK_FINITE}=skip asks. {remedy}"
        )


class FiniteCheck:
    def __init__(self, process_set: ProcessSet, mode: str = "") -> None:
        self.mode = mode or settings.check_finite()
        self._process_set = process_set

    @property
    def is_on(self) -> bool:
        return self.mode != OFF

    @cached_property
    def skips(self) -> bool:
        """For a binding that decides on the reduced gradients, which all ranks have alike."""
        return self.mode == SKIP and not self._is_scaled

    @cached_property
    def _is_scaled(self) -> bool:
        return has_loss_scaler()

    def conclude(self, own: Suspects, add_up: AddUp) -> bool:
        """Collective, after a status that has counted a rank. Returns whether to skip the step."""
        finding = self.locate(own, add_up)
        if self.is_on and self._is_scaled:
            self.mode = OFF
        return self.act(finding, can_skip=not finding.age)

    def locate(self, own: Suspects, add_up: AddUp) -> Finding:
        """Collective. It blames the ranks that had such a value first."""
        step = Step(own_members(self._process_set).ranks, job.current().place.rank, add_up)
        ages = {r: int(age) for r, (age,) in step.gather([own.age if own.names else -1]).items()}
        age = max(ages.values())
        first, *others = (rank for rank in ages if ages[rank] == age)
        name, *more = own.names or [""]
        subject = f"{name[:200]!r}" + f" and {len(more)} more" * bool(more)
        place = f"that of {subject}, on rank {first} (host {as_text(socket.gethostname())})"
        text = NOT_FINITE + step.text_from(first, place)
        text += f", {age} step{'s' * (age > 1)} ago" * (age > 0)
        text += f". So is one on rank{'s' * (len(others) > 1)} {spans(others)}" * bool(others)
        return Finding(f"{text}.", age, min(ages))

    def act(self, finding: Finding, can_skip: bool = True) -> bool:
        """Returns whether to skip the step, or raises."""
        is_reporter = finding.reporter == job.current().place.rank
        if self.mode == SKIP and can_skip:
            count = job.count_skipped_step()
            posting.post(skipped_steps=count)
            if is_reporter and not count & (count - 1):  # so a job that skips them all says so too
                _log.warning("hvdbind: %s The step is skipped (%d so far).", finding.text, count)
            return True
        if self.mode in (SKIP, ERROR):
            too_late = " The weights have moved, so it cannot be skipped." * (self.mode == SKIP)
            raise FloatingPointError(finding.text + too_late)
        if self.mode == WARN and is_reporter:
            _log.warning(
                "hvdbind: %s It spreads to all ranks, and this is the only warning. Set %s to "
                "error or skip to keep it from the weights.",
                finding.text, settings.CHECK_FINITE,
            )  # fmt: skip
        self.mode = OFF
        return False


def names_at(positions: Iterable[Any], names: Sequence[str]) -> Suspects:
    return Suspects([names[position] for position in positions])
