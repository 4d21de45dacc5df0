"""A rank's shards as one of torch's distributed checkpoints, which says where each of them lies.

Each rank writes its own without the others, so a write needs no collective and no shared disk. To
resume, a rank goes through those of all earlier ranks, and torch picks out what it needs of each.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import default_planner, filesystem

from hvdbind.common.state_folder import Files
from hvdbind.torch.elastic.sharded import Sharded, is_dtensor

_NAMES = "__0_0.distcp", ".metadata"
_FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
_dcp: Any = checkpoint


class _InMemory(filesystem.FileSystem):
    """The state's folder writes the files itself, and checks them."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        stream = _KeptOpen(self.files.get(path.name, b""))
        yield stream
        if "w" in mode:
            self.files[path.name] = stream.getvalue()

    def rename(self, path: Any, new_path: Any) -> None:
        self.files[new_path.name] = self.files.pop(path.name)

    def mkdir(self, path: Any) -> None: ...

    def exists(self, path: Any) -> bool:
        return path.name in self.files


class _KeptOpen(io.BytesIO):
    def close(self) -> None: ...


def files_of(handlers: Mapping[str, Sharded]) -> Files:
    shards = {
        f"{path}/{key}": each for path, h in handlers.items() for key, each in h.shards.items()
    }
    encoded = cache(partial(_encode, shards))

    def write(name: str, file: Any) -> None:
        file.write(encoded().pop(name))

    return {name: partial(write, name) for name in _NAMES}


def _encode(shards: dict[str, Any]) -> dict[str, bytes]:
    """The steps of `checkpoint.save`, which would insist on having every part of each tensor."""
    writer = _dcp.FileSystemWriter(Path(), sync_files=False, per_thread_copy_ahead=0)
    writer.fs = _InMemory({})
    planner = _dcp.DefaultSavePlanner(**_FLAT)
    planner.set_up_planner(shards, is_coordinator=True)
    plans, metadata = default_planner.create_default_global_save_plan([planner.create_local_plan()])
    (plan,) = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(plan, planner).wait()])
    return dict(writer.fs.files)


class Gathering:
    """This rank's shards, as they come together from the parts of one commit."""

    def __init__(self, handlers: Mapping[str, Sharded]) -> None:
        self._handlers = handlers
        self._shards: dict[str, dict[str, Any]] = {path: {} for path in handlers}

    def add(self, files: Mapping[str, bytes]) -> None:
        reader = _dcp.FileSystemReader(Path())
        reader.fs = _InMemory(files)
        metadata = reader.read_metadata()
        wanted = {}
        for name, stored in metadata.state_dict_metadata.items():
            path, key = self._split(name)
            if (weight := self._handlers[path].weight_for(key)) is not None:
                known = self._shards[path]
                wanted[name] = known[key] if key in known else _room_for(stored, weight)
        planner = _dcp.DefaultLoadPlanner(**_FLAT)
        planner.set_up_planner(wanted, metadata, is_coordinator=True)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        for name, value in wanted.items():
            path, key = self._split(name)
            self._shards[path][key] = value

    def _split(self, name: str) -> tuple[str, str]:
        path = next(path for path in self._handlers if name.startswith(f"{path}/"))
        return path, name.removeprefix(f"{path}/")

    def finish(self) -> None:
        """Makes them the last commit."""
        for path, handler in self._handlers.items():
            handler.shards = self._shards[path]


def _room_for(stored: Any, weight: torch.Tensor) -> torch.Tensor | None:
    """None for a value that is no tensor."""
    if not isinstance(stored, _dcp.TensorStorageMetadata):
        return None
    if is_dtensor(weight) and weight.shape == stored.size:
        return torch.empty_like(weight.detach(), dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
