"""pytest for the programs of the tests. Most never use it, and it is a third of their start."""

import importlib


class _Lazy:
    def __getattr__(self, name):
        return getattr(importlib.import_module("pytest"), name)


pytest = _Lazy()
