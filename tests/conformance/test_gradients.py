"""The true gradient of a collective is that of the sum of all ranks' losses in one process."""

import numpy as np
import pytest

from harness.gradients import gradient_of
from harness.inputs import process_sets

pytestmark = pytest.mark.frameworks("torch", "cuda", "tensorflow", "jax")


def check_true_gradients(hvd, fw, process_set, prepare=lambda function: function):
    """Each member weights its result in its own way. The model maps all inputs to all results."""
    member, size, root = process_set.rank(), process_set.size(), process_set.ranks[-1]
    options = {"process_set": process_set, **({} if fw.name == "jax" else {"exact_gradient": True})}
    cases = [
        (lambda x: hvd.allgather(x, **options), lambda xs: [xs.ravel()] * size),
        (lambda x: hvd.grouped_allgather([x], **options)[0], lambda xs: [xs.ravel()] * size),
        (lambda x: hvd.broadcast(x, root, **options), lambda xs: [xs[-1]] * size),
        (lambda x: hvd.reducescatter(x, **options), lambda xs: np.split(xs.mean(0), size)),
        (
            lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum, prescale_factor=2.0, **options)[0],
            lambda xs: np.split(2 * xs.sum(0), size),
        ),
    ]

    def weights(of, length):
        return np.arange(length) + 10.0 * of + 1

    def total_loss(results):
        return sum(result @ weights(of, len(result)) for of, result in enumerate(results))

    units = np.eye(2 * size * size).reshape(size, 2 * size, size, 2 * size)[member]
    for collective, model in cases:
        own = fw.tensor(weights(member, len(model(units[0])[member])))
        weighted = prepare(lambda x, collective=collective, own=own: collective(x) * own)
        grad = gradient_of(fw, weighted, fw.tensor(np.ones(2 * size)))
        fw.check(grad, [total_loss(model(unit)) for unit in units], 1e-12)


def test_in_eager_code(hvd, fw):
    check_true_gradients(hvd, fw, hvd.global_process_set)


@pytest.mark.frameworks("tensorflow")
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.native)])
def test_in_a_graph(hvd, fw, xla):
    check_true_gradients(
        hvd, fw, hvd.global_process_set, lambda f: fw.tf.function(f, jit_compile=xla)
    )


@pytest.mark.min_ranks(3)
def test_in_a_process_set(hvd, fw):
    prepare = fw.tf.function if fw.name == "tensorflow" else lambda function: function
    with process_sets(hvd, [0, 2]) as (pair,):
        if pair.included():
            check_true_gradients(hvd, fw, pair, prepare)


@pytest.mark.frameworks("tensorflow")
def test_a_tape_refuses_to_pass_through_a_handle(hvd, fw):
    def reduced(x):
        return hvd.synchronize(hvd.allreduce_async(x, op=hvd.Sum))

    with pytest.raises(NotImplementedError, match="Call the blocking form"):
        gradient_of(fw, lambda x: x * reduced(x), fw.tensor([1.0]))
    grad = gradient_of(fw, lambda x: x * reduced(fw.tf.stop_gradient(x)), fw.tensor([1.0]))
    fw.check(grad, [hvd.size()])
