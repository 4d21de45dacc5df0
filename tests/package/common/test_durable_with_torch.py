"""A TorchState on disk."""

import shutil

import pytest
import torch

from harness.durable import command, interrupt_and_resume
from harness.programs import TESTS

STORED = TESTS / "stored" / "v3" / "torch"
# It is also the program that has written the stored sample, with TERM_AT=3 on 3 ranks.
TRAINING = (STORED / "train.py").read_text()

EXPERTS = """
    import os, torch, hvdbind.torch as hvd
    from harness.durable import end_if_due
    hvd.init()
    model = torch.nn.ModuleDict({n: torch.nn.Linear(1, 1, bias=False) for n in ("gate", "expert")})
    for layer in model.values():
        torch.nn.init.constant_(layer.weight, hvd.rank())
    shared = hvd.DistributedOptimizer(torch.optim.SGD(model.gate.parameters(), 1.0))
    own = torch.optim.SGD(model.expert.parameters(), 1.0, momentum=1.0)
    state = hvd.elastic.TorchState(model, shared, experts=[model.expert], own=own, step=0)
    state.mark_local(*os.environ.get("LOCAL", "experts own").split())

    @hvd.elastic.run
    def train(state):
        while state.step < 5:
            model.zero_grad()
            (-(hvd.rank() + 1) * sum(model.parameters())).sum().backward()
            shared.step(), own.step()
            state.step += 1
            end_if_due(state.step)
            state.commit()

    train(state)
    assert model.gate.weight.item() == 5 * 1.5
    assert model.expert.weight.item() == hvd.rank() + 15 * (hvd.rank() + 1)
    print("right")
    """


def test_a_job_resumes_at_another_size_with_every_sample_once(programs):
    assert interrupt_and_resume(programs, TRAINING, (2, 3)).count("as one process") == 3
    check = """
        import glob, sys, torch
        weights = torch.load(max(glob.glob("state/commit-*/weights.pt")), weights_only=True)
        assert weights["model"]["0.weight"].shape == (3, 2) and "hvdbind" not in sys.modules
        """
    programs.python(check)


@pytest.mark.engines("shm")
def test_the_stored_sample_resumes(programs):
    folder = programs.folder / "state"
    shutil.copytree(STORED / "state", folder)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o700)
    resumed = programs.run(command(programs, 2, source=TRAINING, name="train.py"))
    assert "commit-000000003" in resumed.stderr and resumed.stdout.count("as one process") == 2
    assert list(torch.load(folder / "commit-000000008" / "weights.pt")) == ["model"]


@pytest.mark.engines("shm")
def test_experts_within_the_model_stay_with_their_ranks(programs):
    assert interrupt_and_resume(programs, EXPERTS, (2, 2)).count("right") == 2
    shutil.rmtree(programs.folder / "state")
    unmarked = programs.run(command(programs, 2, source=EXPERTS), 1, LOCAL="experts")
    assert "The state's own trains parameters that are local" in unmarked.stderr
