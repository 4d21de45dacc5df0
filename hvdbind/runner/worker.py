"""The program that each rank of `hvdbind.run` runs. Its outcome is a traceback and a pickle."""

import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import cloudpickle

from hvdbind.contract import settings


def main(folder: Path) -> int:
    trace, pickled = "", b""
    try:
        with (folder / "call").open("rb") as file:
            sys.path[:] = pickle.load(file)
            fn, args, kwargs = pickle.load(file)
        pickled = cloudpickle.dumps(fn(*args, **kwargs))
    except Exception as error:
        sys.last_value = error  # as if it were uncaught, so that the rank leaves as a failing one
        trace = f"on rank {settings.launch().rank}\n{traceback.format_exc()}"
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
    (folder / f"outcome.{settings.launch().process}").write_bytes(pickle.dumps((trace, pickled)))
    return bool(trace)


if __name__ == "__main__":
    sys.exit(main(Path(settings.launch().folder or sys.argv[1])))
