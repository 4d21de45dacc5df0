"""A program that takes a tensor's memory away from an op in flight must not corrupt any other."""

from contextlib import contextmanager

import pytest
import torch

from harness.inputs import await_poll, total

LENGTH = 10_000_000  # so large that freeing it unmaps it

pytestmark = pytest.mark.min_ranks(2)


class Op:
    def __init__(self, hvd, length=LENGTH, form="allreduce_async_"):
        self.hvd, self.start = hvd, getattr(hvd, form)
        self.tensor = torch.full([length], hvd.rank() + 1.0)

    @contextmanager
    def waiting_for_rank_0(self):
        """The other ranks submit before the block, and rank 0 once all have been through it."""
        hvd = self.hvd
        if hvd.rank():
            self.handle = self.start(self.tensor, op=hvd.Sum)
        yield self.tensor
        hvd.allreduce(torch.zeros(1), name="through")
        if not hvd.rank():
            self.handle = self.start(self.tensor, op=hvd.Sum)

    def result(self):
        return self.hvd.synchronize(self.handle)


@pytest.mark.parametrize("form", ["allreduce_async", "allreduce_async_"])
@pytest.mark.parametrize(
    "change", ["data", "set_", pytest.param("share_memory_", marks=pytest.mark.native)]
)
def test_memory_that_is_replaced_while_a_peer_is_late(hvd, form, change):
    op = Op(hvd, form=form)
    with op.waiting_for_rank_0() as tensor:
        if hvd.rank() and change == "data":
            tensor.data = tensor.data.clone()
        elif hvd.rank():
            tensor.set_(tensor.clone()) if change == "set_" else tensor.share_memory_()
        bystander = torch.full([LENGTH], -1.0)
    assert (op.result() == total(hvd)).all() and (bystander == -1).all()


@pytest.mark.native
def test_a_copy_made_before_the_op_ended_and_assigned_after_it(hvd):
    op = Op(hvd, 100)
    with op.waiting_for_rank_0() as tensor:
        early = tensor.clone()
    await_poll(hvd, op.handle)
    tensor.data = early
    assert (op.result() == total(hvd)).all()


@pytest.mark.native
def test_data_of_another_shape_fails_that_op_alone(hvd):
    op = Op(hvd, 1)
    with op.waiting_for_rank_0() as tensor:
        if hvd.rank():
            tensor.data = torch.zeros(3)
    if hvd.rank():
        with pytest.raises(hvd.HorovodInternalError, match=r"shape has become \[3\]"):
            op.result()
    else:
        assert op.result() == total(hvd)
    assert hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum) == total(hvd)


@pytest.mark.native
@pytest.mark.parametrize("nbytes", [0, 64, None], ids=["freed", "shrunk", "grown"])
def test_a_resize_is_an_error_on_every_rank(hvd, nbytes):
    op = Op(hvd)
    with op.waiting_for_rank_0() as tensor:
        if hvd.rank() == 1 and nbytes is None:
            tensor.resize_(2 * LENGTH)
        elif hvd.rank() == 1:
            tensor.untyped_storage().resize_(nbytes)
    cause = "was resized while the op was in flight" if hvd.rank() == 1 else "dropped out"
    with pytest.raises(hvd.HorovodInternalError, match=cause):
        op.result()
    hvd.shutdown()
    hvd.init()


@pytest.mark.native
def test_a_large_result_reuses_only_memory_that_the_program_has_dropped(hvd):
    def result(value):
        return hvd.allreduce(torch.full([(2 << 20) + 7], value + hvd.rank()), op=hvd.Min)

    view, array, storage = result(1.0)[-1:], result(2.0).numpy(), result(3.0).untyped_storage()
    shared = result(4.0).share_memory_().data_ptr()
    result(5.0).numpy()
    addresses, others = set(), []
    for _ in range(8):
        addresses.add(result(6.0).data_ptr())
        others.append(torch.empty((2 << 20) + 7))  # which would take memory that was freed
    new = result(7.0)
    assert len(addresses) < 5 and shared not in addresses and (new == 7).all()
    assert (view[0], array[-1], torch.empty(0).set_(storage)[-1]) == (1, 2, 3)
    assert new.resize_(4 << 20)[0] == 7
