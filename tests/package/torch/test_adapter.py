"""The kinds of tensor that torch has."""

import pytest
import torch

from harness.inputs import await_poll, total

VIEWS = {
    "transposed": lambda base: base.transpose(0, 2),
    "channels_last": lambda base: base.permute(0, 3, 1, 2),
    "sliced": lambda base: base[:, 1:3, ::2],
    "offset": lambda base: base[1:],
}


def numbered(factor):
    return torch.arange(120.0).reshape(2, 3, 4, 5) * factor


@pytest.mark.parametrize("kind", list(VIEWS))
def test_views_keep_their_layout_and_nothing_outside_is_written(hvd, kind):
    view, base = VIEWS[kind], numbered(hvd.rank() + 1)
    result = hvd.allreduce(view(base), op=hvd.Sum)
    assert torch.equal(result, view(numbered(total(hvd))))
    assert result.stride() == torch.empty_like(view(base)).stride()
    gathered = torch.cat([view(numbered(rank + 1)) for rank in range(hvd.size())])
    assert torch.equal(hvd.allgather(view(base)), gathered)

    expected = base.clone()
    view(expected).copy_(result)
    handle = hvd.allreduce_async_(view(base), op=hvd.Sum)
    await_poll(hvd, handle)
    assert torch.equal(base, expected)
    hvd.synchronize(handle)


def test_scalars_and_expanded_tensors(hvd):
    scalar = torch.tensor(hvd.rank() + 1.0)
    assert torch.equal(hvd.allreduce(scalar, op=hvd.Sum), torch.tensor(float(total(hvd))))
    assert hvd.allreduce(scalar.expand(3), op=hvd.Sum).tolist() == [total(hvd)] * 3
    with pytest.raises(ValueError, match="expanded"):
        hvd.allreduce_(scalar.expand(3))


@pytest.mark.native
def test_lazy_conjugation_and_negation(hvd):
    conjugate = torch.tensor([1 + 1j * (hvd.rank() + 1)]).conj()
    assert hvd.allreduce(conjugate, op=hvd.Sum).item() == hvd.size() - 1j * total(hvd)
    assert hvd.allreduce_(conjugate.imag, op=hvd.Sum).item() == -total(hvd)


def test_inference_tensors_and_a_default_device(hvd):
    with torch.inference_mode():
        tensor = torch.full((4, 2), hvd.rank() + 1.0).t()
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    await_poll(hvd, handle)
    assert (hvd.synchronize(handle) == total(hvd)).all()
    with torch.device("meta"):
        assert (hvd.allreduce(tensor, op=hvd.Sum) == total(hvd) * hvd.size()).all()


def test_tensors_without_plain_memory_are_refused(hvd):
    with pytest.raises(ValueError, match="sparse_allreduce_async"):
        hvd.allreduce(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="no memory"):
        hvd.allreduce(torch.ones(2, device="meta"))


def test_autograd_notices_an_op_in_place(hvd):
    weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * saved).sum()
    hvd.allreduce_(saved, op=hvd.Sum)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bf16_compression_keeps_the_range_of_float32(hvd):
    tensor = torch.tensor([2.0**100 * (hvd.rank() + 1), 1 + 2**-10])
    result = hvd.allreduce(tensor, op=hvd.Sum, compression=hvd.Compression.bf16)
    assert result.dtype == torch.float32
    assert result.tolist() == [2.0**100 * total(hvd), hvd.size()]


def test_sparse_allreduce(hvd):
    def own(rank):
        return torch.sparse_coo_tensor([[0, rank, rank]], torch.full((3, 2), rank + 1.0), (5, 2))

    expected = sum(own(rank).to_dense() for rank in range(hvd.size()))
    for op, divisor in [(hvd.Sum, 1), (hvd.Average, hvd.size())]:
        result = hvd.sparse_allreduce_async(own(hvd.rank()), "sparse", op)()
        assert result.is_sparse
        torch.testing.assert_close(result.to_dense(), expected / divisor)
    integers = torch.tensor([1, 0, -3, 100 + hvd.rank()], dtype=torch.int8)
    mean = hvd.sparse_allreduce_async(integers.to_sparse(), "integers", hvd.Average)()
    assert mean.to_dense().tolist() == [1, 0, -3, 100 + (hvd.size() - 1) // 2]
    with pytest.raises(ValueError, match="Average or Sum"):
        hvd.sparse_allreduce_async(own(0), "sparse", hvd.Max)


@pytest.mark.native
def test_collectives_inside_a_compiled_function(hvd):
    @torch.compile(backend="eager")
    def step(tensor):
        return hvd.allreduce(tensor * 2, op=hvd.Sum) + 1

    for turn in range(3):
        assert step(torch.tensor([hvd.rank() + 1.0]) * turn).item() == 2 * turn * total(hvd) + 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors(hvd):
    tensor = numbered(hvd.rank() + 1).cuda().permute(0, 3, 1, 2)
    expected = numbered(total(hvd)).cuda().permute(0, 3, 1, 2)
    torch.testing.assert_close(hvd.allreduce(tensor, op=hvd.Sum), expected, check_stride=True)
    hvd.synchronize(hvd.allreduce_async_(tensor, op=hvd.Sum))
    assert torch.equal(tensor, expected)
    if hvd.size() > 1:
        with pytest.raises(hvd.HorovodInternalError, match="device"):
            hvd.allreduce(tensor if hvd.rank() else tensor.cpu())
