"""hvdrun in the place of torchrun."""

import json
import sys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

_SAVE = """
import json, os, pathlib, hvdbind.numpy as hvd
hvd.init()
pathlib.Path(f"{hvd.rank()}.variables").write_text(json.dumps(dict(os.environ)))
"""


def environments(programs, launcher, **variables):
    """Those of a job's ranks, in their order."""
    programs.run([*launcher, *programs.script(_SAVE)], **variables)
    files = sorted(programs.folder.glob("*.variables"))
    found = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    assert found
    return found
