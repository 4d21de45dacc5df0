"""The program of a shared job's ranks."""

import functools
import importlib.util
import inspect
import os
import sys
import traceback
from contextlib import nullcontext
from multiprocessing.connection import Client
from pathlib import Path

import pytest

from harness.frameworks import KITS
from harness.importing import import_quickly
from harness.jobs import OVERLAPS
from harness.programs import engine_name

BINDINGS = {"cuda": "torch", "sharding": "torch"}


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def serve(framework, engine, layout):
    framework = framework.partition("-")[0]
    (hvd,) = import_quickly(f"hvdbind.{BINDINGS.get(framework, framework)}")
    hvd.init(process_sets="dynamic")
    slots = list(map(int, layout.split("+")))
    assert (hvd.engine_name(), hvd.size()) == (engine_name(engine), sum(slots))
    fixtures = {"hvd": hvd, "fw": KITS.get(framework, object)(), "slots": slots}
    rank = hvd.rank()
    with Client("door") as tests:
        while True:
            try:
                path, name, params = tests.recv()
            except EOFError:
                return
            try:
                test = getattr(load(path), name)
                if "overlap" in params:
                    os.environ["HVDBIND_OVERLAP"] = str(int(OVERLAPS[params.pop("overlap")](rank)))
                wanted = inspect.signature(test).parameters
                with fixtures["fw"].scope() if "fw" in wanted else nullcontext():
                    test(**{key: fixtures[key] for key in wanted if key in fixtures}, **params)
                tests.send(("pass", ""))
            except pytest.skip.Exception as skip:
                tests.send(("skip", str(skip)))
            except BaseException:  # pytest's own failures are not Exceptions
                tests.send(("fail", f"On rank {rank}:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    serve(*sys.argv[1:])
