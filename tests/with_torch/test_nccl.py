"""Tensors on a GPU.

Without one, the same checks run on a rehearsal: CPU tensors that claim to be on cards, and Gloo in
NCCL's place. That covers the routing and the arithmetic, and not the ordering of streams.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from harness.inputs import everyone, process_sets, total
from hvdbind.torch import grads
from hvdbind.torch.adapter import TORCH
from hvdbind.transports import nccl

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]


class Rehearsal:
    stream = staticmethod(nullcontext)

    def __init__(self, card):
        self.card = card

    def hand_back(self, results):
        pass


@contextmanager
def on_cards(hvd, cards):
    """Gives the device, and a spy on the choice of NCCL."""
    with ExitStack() as stack:

        def patch(*arguments, **options):
            return stack.enter_context(mock.patch.object(*arguments, **options))

        device, describe = "cpu", TORCH.describe
        if cards == "real":
            if torch.cuda.device_count() < hvd.size():
                pytest.skip("needs a GPU for each rank")
            device = f"cuda:{hvd.rank()}"
        else:
            patch(TORCH, "describe", lambda *arguments: (*describe(*arguments)[:2], "cuda"))
            patch(nccl, "Ticket", lambda _: Rehearsal(f"card {hvd.rank() * (cards == 'own')}"))
            patch(nccl, "_is_available", lambda: True)
            patch(nccl, "_new_group", torch.distributed.ProcessGroupGloo)
        yield device, patch(nccl.Nccl, "team", autospec=True, side_effect=nccl.Nccl.team)


@pytest.mark.parametrize("cards", ["own", "shared", "real"])
def test_every_collective(hvd, cards):
    rank, size = hvd.rank(), hvd.size()
    with on_cards(hvd, cards) as (device, team), process_sets(hvd, [size - 1]) as (last,):
        inputs = torch.from_numpy(everyone(hvd, (2 * size + 1, 3))).to(device)
        own, summed = inputs[rank], inputs.sum(0)
        group = [own.t(), own.long(), own[0, 0], own[:0], own.bfloat16()]
        expected = [summed.t(), summed.long(), summed[0, 0], summed[:0], summed.bfloat16()]
        same = torch.testing.assert_close
        same(hvd.grouped_allreduce(group, op=hvd.Sum), expected)
        same(hvd.allreduce_(own.clone(), prescale_factor=3, postscale_factor=2), 6 * summed / size)
        large = torch.full([2], 60000.0, dtype=torch.float16, device=device)
        same(hvd.allreduce(large), large)
        same(hvd.broadcast_(own > 0, size - 1), inputs[-1] > 0)
        same(hvd.allgather(own[:rank]), torch.cat([inputs[r, :r] for r in range(size)]))
        same(hvd.reducescatter(own, op=hvd.Sum), summed.tensor_split(size)[rank])
        rows, counts = hvd.alltoall(own, splits=[0] + [2] * (size - 1))
        same(rows, inputs[:, max(0, 2 * rank - 2) : 2 * rank].flatten(0, 1))
        assert counts.tolist() == [2 * bool(rank)] * size
        assert team.call_count == (0 if cards == "shared" else 7)

        team.reset_mock()
        same(hvd.allreduce(own, op=hvd.Max), inputs.amax(0))
        if last.included():
            same(hvd.allreduce(own, process_set=last), own)
        assert not team.called


def test_the_callers_stream_is_followed_and_the_host_never_waits(hvd):
    with on_cards(hvd, "real") as (device, _), torch.cuda.stream(torch.cuda.Stream(device)):
        tensor = hvd.allreduce(torch.zeros(1 << 20, device=device))
        torch.cuda._sleep(2 * 10**9)
        result = hvd.allreduce(tensor.add_(hvd.rank() + 1), op=hvd.Sum)
        assert not torch.cuda.current_stream().query()
        assert (result == total(hvd)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_the_seal_for_gpus_sees_an_edit(dtype):
    values = torch.linspace(-1, 2, 15, dtype=dtype).view(3, 5).t()
    seal = grads._seal_on_device
    assert seal(values) == seal(values.clone()) != seal(values * 0.5)
