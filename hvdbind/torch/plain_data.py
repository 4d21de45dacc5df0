"""Tells the data among an object's attributes from what belongs to the process or the rank."""

from __future__ import annotations

import random
import re
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdbind.training.snapshots import SCALARS, LiveObjects, is_plain_object, members

ABOUT_THE_RANK = re.compile("(^|_)(rank|world_size|num_replicas|device)$")
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_VALUES = (*SCALARS, *GENERATORS, np.ndarray, np.generic, torch.dtype, deque, set, range)


def is_data(value: Any, live: LiveObjects, seen: set[int]) -> bool:
    """Not a function, a module, a file or a foreign parameter, and nothing that holds one."""
    if isinstance(value, _VALUES) or value in live or id(value) in seen:
        return True
    if isinstance(value, Tensor):
        return type(value) is Tensor and not (value.requires_grad and value.is_leaf)
    seen.add(id(value))
    if is_plain_object(value):
        if callable(value) or any(map(ABOUT_THE_RANK.search, vars(value))):
            return False
    elif not isinstance(value, (list, tuple, dict)):
        return False
    held = [*value, *value.values()] if isinstance(value, dict) else [v for _, v in members(value)]
    return all(is_data(item, live, seen) for item in held)
