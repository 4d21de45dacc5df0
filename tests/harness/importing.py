"""Keeps Python's garbage collector from walking a framework's objects again and again."""

import gc
import importlib

ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # Python's own 700 cost a fifth of an import or a trace


def collect_rarely():
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)


def import_quickly(*names):
    """No later collection looks at what they have made, so a fork copies none of its pages."""
    collect_rarely()
    modules = list(map(importlib.import_module, names))
    gc.freeze()
    return modules
