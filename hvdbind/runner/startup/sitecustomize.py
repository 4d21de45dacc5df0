"""Imports our backend for torch.distributed as soon as a process has imported torch.

`hvdrun --as-torch` puts this folder first on Python's path, so every Python of the job runs this
as it starts. It does so through PYTHONPATH, and through the line that `setup.py` installs. Until
torch comes, this imports nothing that Python has not loaded already.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BACKEND = "hvdbind.torch.distributed"


class Watcher(_thread._local):
    """A finder that notes when the imports of torch, and of hvdbind, have ended.

    hvdbind imports torch too, and the backend needs hvdbind's modules whole. So it waits for the
    outermost of these imports in its thread.
    """

    unfinished = 0

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name != "torch" and name.partition(".")[0] != "hvdbind":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and WatchedLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class WatchedLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        WATCHER.unfinished += 1
        try:
            self._loader.exec_module(module)
        finally:
            WATCHER.unfinished -= 1
        import_backend_if_due()


def import_backend_if_due() -> None:
    if WATCHER.unfinished or "torch" not in sys.modules or BACKEND in sys.modules:
        return
    WATCHER.unfinished += 1
    try:
        __import__(BACKEND)
    except Exception as error:
        # A program may take an exception for a lack of torch, and go on without a word.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(
            f"hvdrun --as-torch: {sys.executable} cannot import {BACKEND}: {error}\n"
            "Install hvdbind for that Python with a torch that it supports, or leave the flag out."
        )
    finally:
        WATCHER.unfinished -= 1


def run_hidden_sitecustomize() -> None:
    """The one that Python would have run without this folder."""
    folder, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [other for other in sys.path if os.path.abspath(other) != folder]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


WATCHER = Watcher()
sys.meta_path.insert(0, WATCHER)
import_backend_if_due()  # a .pth file may have imported torch
run_hidden_sitecustomize()
