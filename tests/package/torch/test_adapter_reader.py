"""The core reads torch's own record of a tensor, and must tell apart all that a plan depends on."""

import pytest
import torch

from harness.inputs import total

LOOKALIKES = {
    "transposed": lambda plain: plain.t(),
    "negated": lambda plain: plain._neg_view(),
    "conjugated": lambda plain: plain.conj(),
    "of another dtype": lambda plain: plain.real.long(),
    "flat": lambda plain: plain.view(-1),
    "of six dimensions": lambda plain: plain.view(1, 1, 1, 1, 4, 4),
    "of six dimensions, transposed": lambda plain: plain.view(1, 1, 1, 1, 4, 4).mT,
    "a parameter": lambda plain: torch.nn.Parameter(plain, requires_grad=False),
}


def plain(factor):
    return torch.arange(16.0).view(4, 4) * factor * (1 + 2j)


def test_the_records_of_this_torch_are_understood(hvd):
    from hvdbind.torch.adapter import READER

    assert READER is not None


@pytest.mark.native
@pytest.mark.parametrize("kind", list(LOOKALIKES))
def test_a_tensor_is_not_taken_for_an_earlier_one(hvd, kind):
    """Only rank 0 has the odd tensor, so an error in reading it cannot cancel out."""
    expected = LOOKALIKES[kind](plain(total(hvd)))
    for _ in range(3):
        assert torch.equal(hvd.allreduce(plain(hvd.rank() + 1), op=hvd.Sum), plain(total(hvd)))
        own = LOOKALIKES[kind](plain(hvd.rank() + 1))
        if hvd.rank():
            own = torch.empty(own.shape, dtype=own.dtype).copy_(own)
        assert torch.equal(hvd.allreduce(own, op=hvd.Sum), expected)
        assert torch.equal(hvd.allreduce_(own, op=hvd.Sum), expected)


@pytest.mark.native
@pytest.mark.skipif(not hasattr(torch, "_lazy_clone"), reason="this torch has no lazy clones")
def test_an_op_in_place_on_a_lazy_clone_leaves_the_original_alone(hvd):
    original = plain(hvd.rank() + 1)
    for _ in range(3):
        assert torch.equal(hvd.allreduce_(original._lazy_clone(), op=hvd.Sum), plain(total(hvd)))
        assert torch.equal(original, plain(hvd.rank() + 1))
