"""The program that each rank of `hvdbind.run` runs."""

import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import cloudpickle

from hvdbind.contract import settings


def main(folder: Path) -> int:
    rank = settings.launch().rank
    try:
        with (folder / "call").open("rb") as file:
            sys.path[:] = pickle.load(file)
            fn, args, kwargs = pickle.load(file)
        result = cloudpickle.dumps(fn(*args, **kwargs))
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        text = f"on rank {rank}\n{traceback.format_exc()}"
        (folder / f"error.{rank}").write_bytes(pickle.dumps((text, pickled)))
        return 1
    (folder / f"result.{rank}").write_bytes(result)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
