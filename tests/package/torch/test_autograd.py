"""Gradients of the collectives, by Horovod's rules.

Rank r weights its output by r + 1, so each expected gradient can be worked out by hand.
"""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from harness.inputs import total


def gradient(hvd, collective, rows):
    tensor = torch.ones(rows, 2, dtype=torch.float64, requires_grad=True)
    output = collective(hvd, tensor)
    output.backward(torch.full_like(output, hvd.rank() + 1))
    return tensor.grad[:, 0].tolist()


CASES = {
    "sum": lambda h, t: h.allreduce(t, op=h.Sum),
    "average": lambda h, t: h.allreduce(t),
    "scaled": lambda h, t: h.allreduce(t, op=h.Sum, prescale_factor=2, postscale_factor=3),
    "grouped": lambda h, t: sum(h.grouped_allreduce([t, t * 2], op=h.Sum)),
    "broadcast": lambda h, t: h.broadcast(t, 0),
    "allgather": lambda h, t: h.allgather(t),
    "grouped allgather": lambda h, t: sum(h.grouped_allgather([t, t * 2])),
    "alltoall": lambda h, t: h.alltoall(t),
    "reducescatter": lambda h, t: h.reducescatter(t),
    "reducescatter sum": lambda h, t: h.reducescatter(t, op=h.Sum),
}


def test_gradients_by_hand(hvd):
    size, summed = hvd.size(), total(hvd)
    weights = [rank + 1 for rank in range(size)]
    expected = {
        "sum": [summed] * size,
        "average": [summed / size] * size,
        "scaled": [6 * summed] * size,
        "grouped": [3 * summed] * size,
        "broadcast": [0 if hvd.rank() else summed / size] * size,
        "allgather": [summed / size] * size,
        "grouped allgather": [3 * summed / size] * size,
        "alltoall": weights,
        "reducescatter": weights,
        "reducescatter sum": [size * weight for weight in weights],
    }
    for name, collective in CASES.items():
        assert gradient(hvd, collective, size) == pytest.approx(expected[name]), name


@pytest.mark.horovod
def test_horovod_itself_has_these_gradients(programs):
    programs.job(
        2,
        f"""
        import runpy
        import horovod.torch as hvd
        hvd.init()
        runpy.run_path({__file__!r})["test_gradients_by_hand"](hvd)
        """,
    )


def test_uneven_rows_get_their_own_part_of_the_gradient(hvd):
    rank = hvd.rank()
    tensor = torch.ones(rank + 1, requires_grad=True)
    hvd.allgather(tensor, name="uneven").backward(torch.arange(float(total(hvd))))
    start = rank * (rank + 1) // 2
    assert tensor.grad.tolist() == list(range(start, start + rank + 1))

    splits = list(range(hvd.size()))
    tensor = torch.ones(sum(splits), requires_grad=True)
    (hvd.alltoall(tensor, splits)[0].sum() * (rank + 1)).backward()
    assert tensor.grad.tolist() == [to + 1 for to in splits for _ in range(to)]


def test_neither_a_trace_nor_forward_mode_takes_a_result_for_a_constant(hvd):
    own = torch.tensor([hvd.rank() + 1.0])
    traced = torch.jit.trace(lambda x: hvd.allreduce(x, op=hvd.Sum) + 1, own, check_trace=False)
    assert traced(2 * own).item() == 2 * total(hvd) + 1
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        hvd.allreduce(forward_ad.make_dual(own, own))


TRACERS = {
    "jit.trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


def as_module(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_holds_its_collectives(hvd, tracer):
    def run(x):
        in_place = x * 10
        hvd.allreduce_(in_place, op=hvd.Sum)
        return hvd.allreduce(x, op=hvd.Sum) + in_place

    own = torch.tensor([hvd.rank() + 1.0])
    if torch.__version__ < "2.10" and tracer != "jit.trace":
        with pytest.raises(RuntimeError, match="cannot record a collective"):
            TRACERS["make_fx"](as_module(run), own)
    else:
        assert TRACERS[tracer](as_module(run), own)(2 * own).item() == 22 * total(hvd)


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx"])
def test_a_tracer_refuses_what_its_graph_cannot_hold(hvd, tracer):
    for run in [lambda x: hvd.synchronize(hvd.allreduce_async(x)), lambda x: hvd.scatter(x, 0)]:
        with pytest.raises(RuntimeError, match=r"cannot record .* Call the blocking form"):
            TRACERS[tracer](as_module(run), torch.ones(hvd.size()))


def test_a_second_derivative_through_a_broadcast_involves_every_rank(hvd):
    tensor = torch.tensor(hvd.rank() + 1.0, requires_grad=True)
    cubed = hvd.broadcast(tensor, 0, exact_gradient=True) ** 3
    (first,) = torch.autograd.grad(cubed, tensor, create_graph=True)
    (second,) = torch.autograd.grad(first, tensor)
    assert second.item() == (0 if hvd.rank() else 6 * hvd.size())


def test_second_derivatives(hvd):
    tensor = torch.tensor(hvd.rank() + 1.0, requires_grad=True)
    (first,) = torch.autograd.grad(hvd.allreduce(tensor**3, op=hvd.Sum), tensor, create_graph=True)
    (second,) = torch.autograd.grad(first, tensor)
    assert second.item() == 6 * (hvd.rank() + 1) * hvd.size()
