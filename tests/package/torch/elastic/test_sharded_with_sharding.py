"""FSDP2 and ZeRO under `elastic.run` must equal one process that takes the same batches."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from harness.durable import command
from harness.programs import HVDRUN
from harness.sharding import adam, in_a_group, in_one_process, shard, take_step, whole
from harness.torch_training import make_model

pytestmark = pytest.mark.native

PROGRAM = """
    import glob, os, time, torch, torch.distributed as dist
    import hvdbind.torch as hvd, hvdbind.torch.distributed
    from harness.durable import end_if_due
    from harness.elastic import die_if_due
    from harness.sharding import adam, in_one_process, shard, take_step, whole

    dist.init_process_group("hvdbind")
    pairs = {kind: shard(kind) for kind in os.environ["KINDS"].split()}
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(pair[1], 0.9) for pair in pairs.values()]

    @hvd.elastic.run
    def train(state):
        print("from step", state.step, "on", hvd.size(), flush=True)
        while state.step < 6:
            exec(os.environ.get("EACH", ""))
            for pair, scheduler in zip(pairs.values(), schedulers):
                take_step(*pair, state.step)
                scheduler.step()
            state.step += 1
            end_if_due(state.step)
            state.commit()

    train(hvd.elastic.TorchState(pairs=pairs, schedulers=schedulers, step=0))
    for model, _ in pairs.values():
        torch.testing.assert_close(whole(model), in_one_process(adam, 6, decay=0.9))
    print("as one process")
    dist.destroy_process_group()
    """


@pytest.mark.parametrize("kind", ["fsdp2", "zero"])
@pytest.mark.min_ranks(3)
@in_a_group
def test_a_rollback_in_memory(hvd, kind):
    model, optimizer = shard(kind)
    state = hvd.elastic.TorchState(model, optimizer)
    state.sync()
    for step in range(3):
        for _ in range(2):
            take_step(model, optimizer, 7)
            optimizer.param_groups[0]["lr"] = 5
            state.restore()
        take_step(model, optimizer, step)
        state.commit()
    assert_close(whole(model), in_one_process(adam, 3))


@pytest.mark.min_ranks(3)
@in_a_group
def test_a_sync_makes_the_replicas_of_a_shard_equal(hvd):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (hvd.size(), 1), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(make_model(seed=dist.get_rank()), mesh=mesh)
    hvd.elastic.TorchState(model).sync()
    assert_close(whole(model), make_model().state_dict())


@pytest.mark.slow
@pytest.mark.engines("shm")
def test_it_resumes_at_any_size(programs):
    start, kinds = {"source": PROGRAM}, {"KINDS": "fsdp2 zero"}
    programs.run(command(programs, 3, **start), 143, TERM_AT="2", **kinds)
    ran = programs.run(command(programs, 2, **start), 143, TERM_AT="4", **kinds)
    assert "from step 2 on 2" in ran.stdout

    newest = programs.folder / "state" / "commit-000000004.rank-1"
    from torch.distributed.checkpoint import FileSystemReader

    names = FileSystemReader(newest).read_metadata()
    assert names.state_dict_metadata["pairs['fsdp2'][0]/0.weight"].chunks[0].offsets == (4, 0)
    (newest / "__0_0.distcp").write_bytes(b"damaged")
    ran = programs.run(command(programs, 1, **start), **kinds)
    assert "from step 2 on 1" in ran.stdout and "as one process" in ran.stdout


@pytest.mark.slow
@pytest.mark.engines("shm")
@pytest.mark.preloaded(None)  # since a worker starts its own command again
def test_an_elastic_job_goes_on_from_disk_after_a_death_and_loses_nothing_when_it_grows(programs):
    (programs.folder / "hosts").write_text("localhost:2")
    flags = ["--min-np", "1", "--max-np", "2", "--host-discovery-script", "cat hosts"]
    each = """
if state.step == 2 and hvd.size() == 2:
    while len(glob.glob("state/commit-000000001*")) < 3:
        time.sleep(0.01)
    die_if_due(2)
while state.step == 4 and hvd.size() == 1:
    os.system("echo localhost:3 >draft; mv draft hosts; sleep 0.1")
    state.check_host_updates()
"""
    start = command(programs, 2, *flags, source=PROGRAM)
    printed = programs.run(start, KINDS="fsdp2 zero", DEATHS="0@2", EACH=each).stdout
    assert "from step 1 on 1" in printed and printed.count("from step 4 on 2") == 2
    assert printed.count("as one process") == 2


@pytest.mark.engines("shm")
def test_an_elastic_job_is_refused_without_a_folder(programs):
    start = [*HVDRUN, "-np", "1", "--min-np", "1", *programs.script(PROGRAM)]
    assert "Give hvdrun --state-dir" in programs.run(start, None, KINDS="fsdp2").stderr
