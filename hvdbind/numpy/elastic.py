"""Elastic training for NumPy."""

from __future__ import annotations

from typing import Any

from hvdbind.common.api import Collectives
from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState, State, run
from hvdbind.numpy.adapter import NUMPY

__all__ = ["NumPyState", "ObjectState", "State", "run"]


class NumPyState(ObjectState):
    """An elastic state whose keywords become attributes.

    Each may be an array or any other picklable value.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(Collectives(NUMPY).broadcast_object, rank, **kwargs)
