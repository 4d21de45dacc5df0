"""The collectives in torch's profiler."""

import json
import tempfile

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from hvdbind.torch import profiling

pytestmark = pytest.mark.min_ranks(2)


def test_ops_appear_by_name_and_size_only_while_it_records(hvd):
    own, total = torch.full((2, 3), hvd.rank() + 1.0), sum(range(hvd.size() + 1))
    model = torch.nn.Linear(4, 2)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    hvd.broadcast_parameters(model.state_dict(), 0)
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        for _ in range(2):
            assert (hvd.allreduce(own, name="loss", op=hvd.Sum) == total).all()
        handle = hvd.grouped_allreduce_async([own, own[0].double()], name='a"\\\n', op=hvd.Sum)
        assert (hvd.synchronize(handle)[1] == total).all()
        with pytest.raises(TypeError, match="not str"):
            hvd.allreduce("no tensor", name="bad")
        model(own.new_ones(4)).sum().backward()
        optimizer.step()
    counts = {event.key: event.count for event in recording.key_averages()}
    assert counts["hvdbind::allreduce loss (float32[2, 3], 24 bytes)"] == 2
    for start in ("hvdbind::", "hvdbind::wait for "):
        assert counts[f"{start}allreduce a??? (2 tensors, 48 bytes)"] == 1
    assert any("gradients." in key and "(float32[10], 40 bytes)" in key for key in counts)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        recording.export_chrome_trace(file.name)
        with open(file.name) as written:
            assert "allreduce a???" in str(json.load(written))

    title, profiling._title = profiling._title, None  # so that a call of the hook would fail
    try:
        assert (hvd.allreduce(own, name="loss", op=hvd.Sum) == total).all()
    finally:
        profiling._title = title
