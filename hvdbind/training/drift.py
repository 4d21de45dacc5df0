"""How far apart replicas are whose checksums differ, and whether rounding explains that.

The lowest rank sends its values to the others in sums, as nothing else runs while a rank has
joined. None of this happens in a step that finds equal checksums.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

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

    def _merge(self, array: NDArray[Any]) -> NDArray[Any]:
        """Where all ranks but one hold zeros, a sum of the bits passes on that one's values."""
        return np.asarray(self.add_up(array.view(np.int32)), np.int32).view(array.dtype)
