"""What earlier releases stored must open whole, in a process that has imported nothing of ours."""

from harness.programs import TESTS

READER = """
    import os, pickle, random, pytest, torch

    os.chdir(os.environ["STORED"] + "/v1/torch")
    model = torch.load("model.pt", weights_only=False)
    states = torch.load("states.pt")
    with open("objects.pickle", "rb") as file:
        objects = pickle.load(file)
    with open("../../v2/torch/state.pickle", "rb") as file:
        whole = pickle.load(file)

    import hvdbind.torch as hvd

    hvd.init()
    same = torch.testing.assert_close
    # The writer's batch was 2 and 6, and its ranks' losses had the weights 1 and 2.
    same(model[0].running_mean, torch.full([2], 2.0))
    same(model[0].running_var, torch.full([2], 4.5))
    same(model[0].bias.data, torch.full([2], -0.375))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=9))
    optimizer.load_state_dict(states["optimizer"])
    (model(torch.full((1, 2), 1.0 + hvd.rank())) * (2 * hvd.rank() + 1)).sum().backward()
    optimizer.step()
    same(model[0].running_mean, torch.full([2], (2 + 1.5) / 2))
    same(model[0].bias.data, torch.full([2], -0.375 - 0.25 * (0.5 * 1.5 + 2)))

    order = list(range(11))
    random.Random(4 + 3).shuffle(order)
    sampler = hvd.elastic.ElasticSampler(range(11), seed=4, pad=False)
    sampler.load_state_dict(states["sampler"])
    assert list(sampler) == order[4 + hvd.rank() :: 2]

    state = objects["state"]
    state.batch += 1
    state.restore()
    state.commit()
    assert state.batch == 7 and list(objects["sampler"]) == list(sampler)
    assert objects["process set"].ranks == [0, 1]
    assert isinstance(objects["error"], hvd.HorovodInternalError)
    assert objects["compression"] is hvd.Compression.none

    # The writer of version 2 took one step from a weight of 1, on a gradient of 3.
    whole.model.weight.data += 1
    whole.losses.append(1.0)
    whole.restore()
    whole.sync()
    assert (whole.losses, whole.schedule.last_epoch) == ([2.0], 1)
    with pytest.raises(ValueError, match="hvd.DistributedOptimizer again"):
        whole.optimizer.step()
    optimizer = hvd.DistributedOptimizer(whole.optimizer, op=hvd.Sum)
    whole.model(torch.tensor([2.0 + hvd.rank()])).backward()
    optimizer.step()
    assert whole.model.weight.item() == 1 - 0.25 * 3 - 0.125 * (0.5 * 3 + 5)
    print("opened")
    """


def test_the_files_of_versions_1_and_2(programs):
    ran = programs.job(2, READER, STORED=str(TESTS / "stored"))
    assert ran.stdout.count("opened") == 2
