"""The state that a technique adds to an optimizer must outlive a job and a worker."""

import pytest
import torch
from torch.testing import assert_close

from harness.durable import command

PROGRAM = """
    import os, torch, hvdbind.torch as hvd
    from harness.durable import end_if_due
    from harness.elastic import die_if_due
    from harness.sharding import take_step
    from harness.torch_training import make_model, momentum_sgd

    hvd.init()
    choices = [
        {"compression": hvd.Compression.powersgd(1)},
        {"sync_hosts_every": 3, "outer_lr": 0.7, "outer_momentum": 0.9},
    ]
    models = torch.nn.ModuleList(make_model() for _ in choices)
    optimizers = [
        hvd.DistributedOptimizer(momentum_sgd(model.parameters()), **choice)
        for model, choice in zip(models, choices)
    ]

    @hvd.elastic.run
    def train(state):
        while state.step < 6:
            die_if_due(state.step)
            for model, optimizer in zip(models, optimizers):
                take_step(model, optimizer, state.step, (hvd.rank(), hvd.size()))
            state.step += 1
            end_if_due(state.step)
            state.commit()

    train(hvd.elastic.TorchState(models, optimizers=optimizers, step=0))
    if hvd.rank() == 0:
        torch.save(models.state_dict(), os.environ["OUT"])
    """


@pytest.mark.slow
@pytest.mark.engines("shm")
def test_neither_a_resume_nor_a_death_changes_the_course_of_training(programs):
    programs.job(2, PROGRAM, OUT="undisturbed")
    programs.run(command(programs, 2, source=PROGRAM), 143, TERM_AT="2")
    programs.run(command(programs, 3, "--min-np", "2", source=PROGRAM), DEATHS="0@4", OUT="resumed")
    assert_close(*(torch.load(programs.folder / name) for name in ("resumed", "undisturbed")))
