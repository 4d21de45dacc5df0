"""`ElasticSampler`."""

import random


def test_the_sampler_pads_as_horovod_does(hvd):
    order = list(range(13))
    random.Random(5 + 2).shuffle(order)
    sampler = hvd.elastic.ElasticSampler(range(13), seed=5)
    for done in (0, 12, 14):
        sampler.load_state_dict({"epoch": 2, "processed_num": done})
        shares = hvd.allgather_object(list(sampler))
        assert {len(share) for share in shares} == {len(sampler)}
        dealt = [sample for turn in zip(*shares) for sample in turn]
        assert dealt[: len(order[done:])] == order[done:]
        assert len(dealt) - len(order[done:]) < hvd.size()
