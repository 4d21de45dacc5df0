"""The replica check: whether the ranks that train together still hold the same weights.

Every step adds the same few numbers to a sum that it makes anyway, so no op depends on a rank's own
count of steps. Now and then those numbers hold a checksum. Only sums are used, because nothing else
runs while a rank has joined, and a joined rank adds nothing to them. Checksums that differ are no
alarm yet: the ranks then measure how far apart they are, as they may only round differently.
"""

from __future__ import annotations

import functools
import logging
import weakref
import zlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.common.process_sets import ProcessSet, host_process_set, own_members
from hvdbind.contract.errors import DIFFERENCE, HorovodInternalError, ReplicasDiffer
from hvdbind.contract.ops import name_ranks
from hvdbind.status import posting

# How far apart replicas are whose checksums differ, and whether rounding explains that. The lowest
# rank sends its values to the others. None of this happens in a step that finds equal checksums.

AddUp = Callable[[Any], Any]
"""Sums a list or an array of int32 numbers over the ranks that are in this step."""

_EPSILON = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    **dict.fromkeys(["float32", "complex64"], 2.0**-23),
    **dict.fromkeys(["float64", "complex128"], 2.0**-52),
}
_UPDATE_ERROR = 512  # in epsilons: Adam's 1 - beta ** step loses about that many to cancellation
_STORING_ERROR = 4  # in epsilons for a step. These errors have either sign, so they add up slowly.
_MOST_ROUNDING = 1 / 16  # beyond which replicas are different models, whatever the cause
_PIECE = 1 << 20  # values in one op
_TEXT_BYTES = 1024


class Drift(NamedTuple):
    distance: float  # the greatest between a value and the lowest rank's
    magnitude: float  # of the lowest rank's largest value

    def __str__(self) -> str:
        return f"by up to {self.distance:.2g}, in values of up to {self.magnitude:.2g}"


def rounding_error(dtype: str, steps: int) -> float:
    """The share of a parameter's largest value by which that many steps may round differently."""
    epsilon = _EPSILON.get(dtype, 0)
    computing = _UPDATE_ERROR * min(epsilon, _EPSILON["float32"])
    return min(computing + _STORING_ERROR * epsilon * float(np.sqrt(steps)), _MOST_ROUNDING)


class Step(NamedTuple):
    """The ranks that train together, of which some may have joined."""

    ranks: Sequence[int]
    own_rank: int
    add_up: AddUp

    def gather(self, numbers: Sequence[float]) -> dict[int, tuple[float, ...]]:
        """The numbers of each rank that is present, in the order of ranks."""
        table = np.zeros((len(self.ranks), 1 + len(numbers)))
        table[self.ranks.index(self.own_rank)] = 1, *numbers
        rows = zip(self.ranks, self._merge(table.ravel()).reshape(table.shape).tolist())
        return {rank: tuple(row) for rank, (present, *row) in rows if present}

    def drift_from(self, root: int, array: Any) -> Drift:
        """Of this rank's array from the root's, which must have its size and dtype."""
        values, distance, magnitude = np.ravel(array), 0.0, 0.0
        wide = np.complex128 if np.iscomplexobj(values) else np.float64
        for start in range(0, values.size, _PIECE):
            own = values[start : start + _PIECE].astype(wide)
            roots = self._merge(own if self.own_rank == root else np.zeros_like(own))
            unequal = (own != roots) & ~(np.isnan(own) & np.isnan(roots))
            gap = np.abs(own[unequal] - roots[unequal]).max(initial=0)
            distance = max(distance, np.inf if np.isnan(gap) else float(gap))
            magnitude = float(np.abs(roots[np.isfinite(roots)]).max(initial=magnitude))
        return Drift(distance, magnitude)

    def text_from(self, root: int, text: str) -> str:
        own = text.encode(errors="replace")[:_TEXT_BYTES] if self.own_rank == root else b""
        merged = self._merge(np.frombuffer(own.ljust(_TEXT_BYTES, b"\0"), np.uint8).copy())
        return merged.tobytes().rstrip(b"\0").decode(errors="replace")

    def _merge(self, array: NDArray[Any]) -> NDArray[Any]:
        """Where all ranks but one hold zeros, a sum of the bits passes on that one's values."""
        return np.asarray(self.add_up(array.view(np.int32)), np.int32).view(array.dtype)


# The checksums, and when they are compared.

LONGEST_INTERVAL = 64  # in steps, unless the weights are so large that the next limit is higher
BYTES_PER_STEP = 1 << 20  # checksummed on average, which takes about 0.1 ms
_DIGITS = 4  # of a checksum, a byte each, so that sums of their squares fit in an int32
_ADVICE = (
    "The usual causes are a missing broadcast at the start or after join(), a scheduler that steps "
    "on only some ranks, and an optimizer that bypasses step(). If they are meant to differ, set "
    f"{settings.CHECK_REPLICAS}=off."
)

NO_JOIN = (
    "A rank has called join() while others still train, which sync_hosts_every does not allow: it "
    "would miss the exchanges between hosts. Give every rank the same number of steps."
)

# Whatever is about to broadcast the weights. Until it has, they may differ.
pending_broadcasts: weakref.WeakSet[object] = weakref.WeakSet()


class Checksum(NamedTuple):
    name: str
    value: int
    nbytes: int
    dtype: str = ""
    read: Callable[[], Any] | None = None  # gives NumPy the values, until the step has concluded


class Replica(NamedTuple):
    """What must be equal on all ranks, in an order that is the same on all of them."""

    parameters: Sequence[Checksum]
    learning_rates: Sequence[float] = ()

    def checksums(self) -> list[Checksum]:
        """The last is of the learning rates, which a schedule may have computed in float32."""
        rates = checksum("", np.array(self.learning_rates, np.float64))._replace(dtype="float32")
        return [*self.parameters, rates]


def checksum(name: str, array: Any) -> Checksum:
    """Of anything that NumPy can view."""
    values = np.ascontiguousarray(array)
    value = _native.fingerprint(values.ctypes.data, values.nbytes)
    return Checksum(name, value, values.nbytes, values.dtype.type.__name__, lambda: array)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Adds the position to each name if any two are equal, as TensorFlow's often are."""
    if len(set(names)) == len(names):
        return list(names)
    return [f"{name} at index {index}" for index, name in enumerate(names)]


class _Finding(NamedTuple):
    subject: str
    sides: list[list[int]]  # the ranks, grouped by their value
    size: str

    def place(self) -> str:
        sides = " and another on ".join(map(name_ranks, self.sides))
        return f"{self.subject} has one value on {sides}"

    def extent(self) -> str:
        return f"{self.subject[0].upper()}{self.subject[1:]} differs {self.size}"


class _Counts(NamedTuple):
    """Of ranks. The digits of the checksum and their squares follow these."""

    present: int
    comparing: int
    off: int
    strict: int


WIDTH = len(_Counts._fields) + 2 * _DIGITS


class ReplicaCheck:
    """Each step calls `contribute`, sums the result over the ranks, and calls `conclude`.

    It compares nothing in the first `delay` steps, or while a broadcast is pending.
    """

    def __init__(self, process_set: ProcessSet, delay: int = 0) -> None:
        self._process_set = process_set
        self._delay = delay
        self._is_waiting = False  # in this step
        self._mode = settings.check_replicas()
        self._job: job.Job | None = None
        self._checksums: list[Checksum] = []  # from `contribute` until `conclude`
        self._bypassed: tuple[str, int] | None = None
        self.needs_values = False  # asks for a `read` from a caller to whom that means a copy

    def _restart(self, current: job.Job) -> None:
        self._job, self._epoch = current, current.epoch
        self._countdown, self._interval = 0, 1
        self._initial: list[int] | None = None  # the weights of the first step, until they move
        self._trained = False
        self._missed_ranks = False
        self._steps_apart = 0  # since the checksums were last equal
        self._magnitudes: dict[str, float] = {}  # the largest seen, as errors outlast them

    def is_due(self) -> bool:
        """Whether the next `contribute` will measure the replica."""
        if (current := job.current()) is not self._job:
            self._restart(current)
        rejoined = self._missed_ranks and current.epoch != self._epoch
        is_time = self._countdown <= 0 or rejoined
        return is_time and self._mode != "off" and not self._must_wait()

    def _must_wait(self) -> bool:
        return self._delay > 0 or bool(pending_broadcasts)

    def contribute(self, measure: Callable[[], Replica]) -> list[int]:
        """WIDTH numbers, of which the first is 1. Call it before the step moves a weight."""
        posting.count_step()
        return self._numbers(measure)

    def _numbers(self, measure: Callable[[], Replica]) -> list[int]:
        self._bypassed, self._is_waiting = None, self._must_wait()
        if self._is_waiting:
            self._delay -= 1
            return [1] + [0] * (WIDTH - 1)
        comparing = self.is_due() and self._measure(measure)
        counts = _Counts(1, comparing, self._mode == "off", self._mode == "error")
        if not comparing:
            return [*map(int, counts), *[0] * 2 * _DIGITS]
        return [*map(int, counts), *spread(each.value for each in self._checksums)]

    def _measure(self, measure: Callable[[], Replica]) -> bool:
        """False until the weights have moved, as many programs broadcast after the first batch."""
        self._checksums, self._missed_ranks = measure().checksums(), False
        weights = [parameter.value for parameter in self._checksums[:-1]]
        if self._initial is None:
            self._initial = weights
        elif weights != self._initial:
            self._trained = True
        elif not self._trained:
            self._back_off()
        return self._trained

    def _back_off(self) -> None:
        nbytes = sum(parameter.nbytes for parameter in self._checksums[:-1])
        self._countdown = self._interval
        self._interval = min(2 * self._interval, max(LONGEST_INTERVAL, nbytes // BYTES_PER_STEP))

    def conclude(self, totals: Sequence[int], add_up: AddUp) -> None:
        """Every rank in the step reaches the same verdict. `add_up` runs only after a bad one."""
        if self._process_set is host_process_set and totals[0] != host_process_set.size():
            raise HorovodInternalError(NO_JOIN)
        if self._is_waiting:
            return
        try:
            self._conclude(_Counts(*totals[: -2 * _DIGITS]), totals[-2 * _DIGITS :], add_up)
        finally:
            self._checksums = []  # they may hold the weights, which an update would have to copy

    def _conclude(self, counts: _Counts, digits: Sequence[int], add_up: AddUp) -> None:
        if counts.off:
            self._mode = "off"
            return
        if counts.present < len(own_members(self._process_set).ranks):
            self._missed_ranks, self._epoch = True, job.current().epoch
        self._countdown -= 1
        self._steps_apart += 1
        if counts.comparing == counts.present:
            self._back_off()
            if are_equal(digits, counts.present):
                self._steps_apart, self.needs_values = 0, False
            else:
                ranks = own_members(self._process_set).ranks
                self._examine(counts, Step(ranks, job.current().place.rank, add_up))
        elif counts.comparing:  # the ranks count differently, so all compare in the next step
            self._countdown, self._trained = 0, True

    def note_bypass(self, name: str, measure: Callable[[], Checksum]) -> None:
        """For a gradient that was dropped with no op made, so that the ranks cannot compare.

        A weight that moves between two such drops is being trained on this rank's gradients alone.
        """
        before, ranks = self._bypassed, own_members(self._process_set).ranks
        if self._mode == "off" or len(ranks) < 2 or (before and before[0] != name):
            return
        self._bypassed = name, measure().value
        if before and before != self._bypassed:
            finding = f"parameter {name!r} moves on gradients that were never reduced"
            self._raise_or_warn(finding, self._mode == "error", reporter=ranks[0])

    def _examine(self, counts: _Counts, step: Step) -> None:
        """Reports the first parameter, and the learning rate, if they differ beyond rounding."""
        unreadable = any(each.nbytes and not each.read for each in self._checksums)
        digits = [number for each in self._checksums for number in spread([each.value])]
        unready, *totals = step.add_up([int(unreadable), *digits])
        self.needs_values = True
        if unready:
            self._countdown = 0
            return
        rows = np.reshape(totals, (-1, 2 * _DIGITS)).tolist()
        *equal, rates_are_equal = (are_equal(row, counts.present) for row in rows)
        *parameters, rates = self._checksums
        suspects = (parameter for parameter, is_equal in zip(parameters, equal) if not is_equal)
        drifts = filter(None, (self._judge(f"parameter {p.name!r}", p, step) for p in suspects))
        findings = list(islice(drifts, 1))
        if not rates_are_equal and (finding := self._judge("the learning rate", rates, step)):
            findings.append(finding)
        if findings:
            places = "; ".join(finding.place() for finding in findings)
            text = ". ".join([places, *(finding.extent() for finding in findings)])
            self._raise_or_warn(text, bool(counts.strict), reporter=findings[0].sides[0][0])

    def _judge(self, subject: str, own: Checksum, step: Step) -> _Finding | None:
        """None if rounding explains the difference."""
        outlines = step.gather([_combine([own.value]), own.nbytes, zlib.crc32(own.dtype.encode())])
        holders: dict[tuple[float, ...], list[int]] = {}
        for rank, outline in outlines.items():
            holders.setdefault(outline, []).append(rank)
        sides = list(holders.values())
        if len({outline[1:] for outline in holders}) > 1 or not own.read:
            return _Finding(subject, sides, "in its size, its dtype or in being trained")
        drift = step.drift_from(min(outlines), own.read())
        magnitude = max(drift.magnitude, self._magnitudes.get(subject, 0))
        self._magnitudes[subject] = magnitude
        allowed = magnitude * rounding_error(own.dtype, self._steps_apart)
        distances, allowances = zip(*step.gather([drift.distance, allowed]).values())
        if max(distances) <= max(allowances):
            return None
        return _Finding(subject, sides, str(drift._replace(distance=max(distances))))

    def _raise_or_warn(self, findings: str, strict: bool, reporter: int) -> None:
        message = f"{DIFFERENCE}{findings}. {_ADVICE}"
        if strict:
            raise ReplicasDiffer(message)
        self._mode = "off"
        if job.current().place.rank == reporter:
            _warn_once(message)


class AnchorCheck(ReplicaCheck):
    """For the exchanges between hosts, which are rare and slow enough to compare in each."""

    def contribute(self, measure: Callable[[], Replica]) -> list[int]:
        return self._numbers(measure)

    def _restart(self, current: job.Job) -> None:
        super()._restart(current)
        self._trained = True

    def _back_off(self) -> None:
        pass


def _combine(values: Iterable[float]) -> int:
    return zlib.crc32(repr(list(values)).encode())


def spread(values: Iterable[float]) -> list[int]:
    """A few small numbers, whose sums over the ranks show whether all have the same values."""
    digits = _combine(values).to_bytes(_DIGITS, "little")
    return [*digits, *(digit**2 for digit in digits)]


def are_equal(totals: Sequence[int], ranks: int) -> bool:
    """Numbers are equal exactly when their variance is 0, which the two sums show."""
    return all(total**2 == ranks * squares for total, squares in zip(totals, totals[_DIGITS:]))


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("hvdbind").warning("hvdbind: %s", message)
