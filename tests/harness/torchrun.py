"""hvdrun in the place of torchrun."""

import json
import sys
from typing import NamedTuple

from harness.programs import TESTS

SCRIPTS = TESTS / "programs/for_torchrun"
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


class Outcome(NamedTuple):
    weights: list[dict]  # of each rank
    backend: str  # the one that has carried the job


def train(programs, launcher, script, *arguments, size=2, first="", **variables):
    """Runs a script of `for_torchrun`, and checks that its ranks formed one job.

    `first` is code to run before it. Our backend may answer to Gloo's name, so Gloo shows by its
    threads, and ours by its timeline.
    """
    import torch

    timeline = programs.folder / "timeline.json"
    program = [sys.executable, SCRIPTS / f"with_{script}.py"]
    if first:
        found = f"import sys; sys.path.append({str(SCRIPTS)!r})"
        program = programs.script(f"{first}\n{found}\nimport with_{script}")
    programs.run([*launcher, *program, *arguments], HOROVOD_TIMELINE=str(timeline), **variables)
    files = sorted(programs.folder.glob("*.outcome"))
    ranks = list(map(torch.load, files))
    assert [rank["ranks"] for rank in ranks] == [list(range(size))] * size
    carriers = {"gloo" for rank in ranks if rank["has_gloo"]}
    if timeline.exists() and "allgather" in timeline.read_text().lower():
        carriers.add("hvdbind")
    for file in (*files, timeline):
        file.unlink(missing_ok=True)
    return Outcome([rank["weights"] for rank in ranks], " and ".join(sorted(carriers)))


def of_one_process(ranks):
    """The weights of the small model, from the batches of those ranks."""
    from harness import torch_training

    model = torch_training.make_model()
    torch_training.train(model, torch_training.momentum_sgd(model.parameters()), ranks)
    return model.state_dict()
