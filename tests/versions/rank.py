"""One rank of a row: rank.py PROGRAM [unknown]. It leaves its outcome in the working directory."""

import fcntl
import importlib
import json
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path


@contextmanager
def unknown_version(framework):
    real = framework.__version__
    framework.__version__ = type(real)("99.0.0")
    yield
    framework.__version__ = real


name, *as_unknown = sys.argv[1:]
# The ranks import in turn, or each would compile a new environment's bytecode.
with open("importing", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    framework = importlib.import_module(name.removeprefix("use_"))
    with unknown_version(framework) if as_unknown else nullcontext():
        program = importlib.import_module(name)

program.hvd.init()
outcome = program.check()
Path(f"outcome-{program.hvd.rank()}.json").write_text(json.dumps(outcome))
