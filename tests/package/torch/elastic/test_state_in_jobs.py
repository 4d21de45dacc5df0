"""Elastic training must equal one process that takes the same batches."""

import copy
import json
import sys

import pytest
import torch

from harness.programs import HVDRUN, ROOT
from harness.torch_training import batch, make_model, momentum_sgd, train

pytestmark = pytest.mark.native

SAMPLES, BATCH = 61, 2
PROGRAM = f"""
    import json, os, torch, hvdbind.torch as hvd
    from harness.elastic import die_if_due
    from harness.torch_training import batch, make_model, momentum_sgd

    hvd.init()
    model = make_model(seed=int(os.environ["HVDBIND_WORKER"]))
    optimizer = hvd.DistributedOptimizer(momentum_sgd(model.parameters()), groups=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = hvd.elastic.ElasticSampler(range({SAMPLES}), seed=3, pad=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)

    class Total:  # of a bias over the steps
        def __init__(self):
            self.layer, self.value = model[2], 0

        def update(self):
            self.value = self.value + self.layer.bias.detach()

    @hvd.elastic.run
    def train(state):
        for index, samples in enumerate(torch.utils.data.BatchSampler(sampler, {BATCH}, False)):
            loss = sum(model(batch(0, sample)[0]).square().sum() for sample in samples) / 99
            scaler.scale(loss).backward()
            die_if_due(state.step)
            scaler.step(optimizer)
            die_if_due(f"update-{{state.step}}")
            hvd.allreduce(loss.detach(), name="loss")
            scaler.update()
            state.total.update()
            optimizer.zero_grad()
            scheduler.step()
            sampler.record_batch(index, {BATCH})
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
            with open("log", "a") as log:
                log.write(json.dumps([state.step, hvd.rank(), hvd.size(), samples]) + "\\n")
        last = hvd.join()
        hvd.broadcast_parameters(model.state_dict(), last)
        return hvd.broadcast_object(state.total.value, last)

    others = dict(scheduler=scheduler, sampler=sampler, scaler=scaler, total=Total(), step=0)
    total = train(hvd.elastic.TorchState(model, optimizer, **others))
    if hvd.rank() == hvd.size() - 1:  # which ran out of samples first
        torch.save([model.state_dict(), total], "weights")
    """


@pytest.mark.slow
def test_deaths_and_a_newcomer_change_neither_samples_nor_weights(programs):
    flags = ["-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0", "0"]
    programs.run([*HVDRUN, *flags, *programs.script(PROGRAM)], DEATHS="0@update-3")
    check_against_one_process(programs.folder, sizes={2})


@pytest.mark.slow
def test_going_on_with_fewer(programs):
    programs.run(
        [*HVDRUN, "-np", "3", "--min-np", "1", *programs.script(PROGRAM)], DEATHS="1@3 0@7"
    )
    check_against_one_process(programs.folder, sizes={1, 2, 3})


def check_against_one_process(folder, sizes):
    steps = {}
    for step, rank, size, samples in map(json.loads, (folder / "log").read_text().splitlines()):
        known_size, batches = steps.get(step, (size, {}))  # a step that is done again replaces it
        steps[step] = size, {**(batches if known_size == size else {}), rank: samples}
    assert {size for size, _ in steps.values()} == sizes
    model = make_model(seed=0)
    optimizer = momentum_sgd(model.parameters())
    scheduler, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    total = 0
    for _, (size, batches) in sorted(steps.items()):
        samples = [sample for own in batches.values() for sample in own]
        optimizer.zero_grad()
        sum(model(batch(0, s)[0]).square().sum() for s in samples).div(99 * size).backward()
        optimizer.step()
        scheduler.step()
        seen += samples
        total = total + model[2].bias.detach()
    assert sorted(seen) == list(range(SAMPLES))
    torch.testing.assert_close(torch.load(folder / "weights"), [model.state_dict(), total])


CHANGING = """
    import os, time, torch, hvdbind.torch as hvd
    from harness.elastic import die_if_due
    from harness.torch_training import make_model, momentum_sgd, train

    pair = hvd.ProcessSet([0, 2])  # unregistered while the job has two ranks
    hvd.init(process_sets=[pair])
    model, side_model = (make_model(seed + int(os.environ["HVDBIND_WORKER"])) for seed in (0, 9))
    optimizer = hvd.DistributedOptimizer(momentum_sgd(model.parameters()))
    side = hvd.DistributedOptimizer(momentum_sgd(side_model.parameters()), process_set=pair)
    SIZES = [2, 2, 3, 3, 3, 3, 3, 3, 2, 2]

    @hvd.elastic.run
    def run(state):
        while state.step < len(SIZES):
            if hvd.size() != SIZES[state.step]:
                if hvd.rank() == 0:
                    with open("hosts.new", "w") as hosts:
                        hosts.write(f"localhost:{SIZES[state.step]}")
                    os.replace("hosts.new", "hosts")
                time.sleep(0.05)
            else:
                train(model, optimizer, [hvd.rank()], [state.step])
                die_if_due(state.step)
                if hvd.size() == 3:
                    train(side_model, side, [hvd.rank()], [state.step])
                state.step += 1
            state.commit()

    run(hvd.elastic.TorchState(model, optimizer, side_model=side_model, side=side, step=0))
    if hvd.rank() == 0:
        torch.save([model.state_dict(), side_model.state_dict()], "weights")
    """


@pytest.mark.slow
def test_growing_replacing_and_shrinking_with_a_process_set(programs):
    """When worker 1 dies, worker 2 takes its rank and so leaves the set."""
    (programs.folder / "hosts").write_text("localhost:2")
    flags = ["-np", "2", "--min-np", "2", "--max-np", "3", "--host-discovery-script", "cat hosts"]
    command = [*HVDRUN, *flags, "--blacklist-cooldown-range", "0", "0", *programs.script(CHANGING)]
    ran = programs.run(command, DEATHS="1@5", HVDBIND_CHECK_REPLICAS="error", HVDBIND_OVERLAP="1")
    assert "returning to the last commit" in ran.stderr
    model, side_model = make_model(0), make_model(9)
    optimizer = momentum_sgd(model.parameters())
    for size, steps in [(2, [0, 1]), (3, range(2, 8)), (2, [8, 9])]:
        train(model, optimizer, range(size), steps)
    train(side_model, momentum_sgd(side_model.parameters()), [0, 2], range(2, 8))
    expected = [model.state_dict(), side_model.state_dict()]
    torch.testing.assert_close(torch.load(programs.folder / "weights"), expected)


@pytest.mark.slow
def test_replicas_that_differ_are_not_retried(programs):
    program = """
        import hvdbind.torch as hvd
        from harness.torch_training import train, twins

        hvd.init()
        (model, optimizer, ranks), _ = twins(hvd)

        @hvd.elastic.run
        def run(state):
            model[0].bias.data += hvd.rank()
            train(model, optimizer, ranks)

        run(hvd.elastic.TorchState(model, optimizer))
        """
    command = [*HVDRUN, "-np", "2", "--min-np", "2", *programs.script(program)]
    ran = programs.run(command, status=1, HVDBIND_CHECK_REPLICAS="error")
    assert "The replicas differ: parameter '0.bias'" in ran.stderr
    assert "returning to the last commit" not in ran.stderr


def test_a_commit_survives_two_restores(hvd):
    model = make_model(seed=hvd.rank())
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.ones(4).double()).sum().backward()
        optimizer.step()

    step()
    state = hvd.elastic.TorchState(model, optimizer, epoch=hvd.rank())
    state.sync()
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    for _ in range(2):
        step()
        state.epoch += 1
        state.restore()
        torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], expected)
        assert state.epoch == 0
    torch.testing.assert_close(hvd.broadcast_object(expected), expected)


@pytest.mark.slow
def test_the_example(programs):
    example = [sys.executable, ROOT / "examples" / "torch_elastic.py"]
    output = programs.run([*HVDRUN, "-np", "3", "--min-np", "2", *example]).stdout
    assert "2 ranks on" in output and "replicas identical: True" in output
