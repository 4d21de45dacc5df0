"""What every framework must compute on two ranks, with NumPy's values to hold it to."""

import numpy as np

STEPS, RATE = 4, 0.05

_FIRST, _SECOND = _INPUTS = np.arange(16, dtype="float32").reshape(2, 4, 2) ** 2
_random = np.random.default_rng(0)
_FEATURES = _random.normal(size=(2, 6, 3)).astype("float32")
_TARGETS = _random.normal(size=(2, 6, 1)).astype("float32")
_WEIGHTS = _random.normal(size=(2, 3, 1)).astype("float32")


def same(result, expected):
    assert np.shape(result) == np.shape(expected), (result, expected)
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-5, atol=1e-6)


def own_input(hvd):
    return _INPUTS[hvd.rank()].copy()


def blocking_collectives(hvd, own):
    """Each one that can be compiled. `check_blocking` takes the results."""
    hvd.barrier()
    return [
        hvd.allreduce(own, op=hvd.Sum),
        hvd.grouped_allreduce([own, own * 3])[1],
        hvd.allgather(own),
        hvd.grouped_allgather([own, own[:1]])[1],
        hvd.broadcast(own, 1),
        hvd.alltoall(own),
        hvd.reducescatter(own, op=hvd.Sum),
        hvd.grouped_reducescatter([own * 3, own], op=hvd.Average)[1],
    ]


def check_blocking(hvd, results):
    total, half = _FIRST + _SECOND, slice(2 * hvd.rank(), 2 * hvd.rank() + 2)
    expected = [
        total,
        total * 1.5,
        np.concatenate(_INPUTS),
        _INPUTS[:, 0],
        _SECOND,
        np.concatenate(_INPUTS[:, half]),
        total[half],
        total[half] / 2,
    ]
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        same(result, wanted)


def scaled_sum(hvd, own):
    """`check_gradient` takes its gradient."""
    return hvd.allreduce(own, op=hvd.Sum)[0, 0] * (hvd.rank() + 1)


def check_gradient(gradient):
    same(gradient, [[1 + 2, 0], [0, 0], [0, 0], [0, 0]])


def check_eager(hvd, own):
    rank, total = hvd.rank(), _FIRST + _SECOND
    check_blocking(hvd, blocking_collectives(hvd, own))
    same(hvd.synchronize(hvd.allreduce_async(own, op=hvd.Sum)), total)
    same(hvd.allgather(own[: rank + 1]), [_FIRST[0], *_SECOND[:2]])
    assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
    assert hvd.allgather_object(rank) == [0, 1]
    same(hvd.scatter(own, 0), np.split(_FIRST, 2)[rank])
    reduced, gathered = hvd.reduce(own, 0, op=hvd.Sum), hvd.gather(own, 0)
    if rank == 0:
        same(reduced, total)
        same(gathered, np.concatenate(_INPUTS))
        same(hvd.recv(1), _SECOND)
    else:
        hvd.send(own, 0)


def own_problem(hvd):
    """The features, the targets and the first weights of a linear model. The ranks' all differ."""
    return [each[hvd.rank()].copy() for each in (_FEATURES, _TARGETS, _WEIGHTS)]


def check_trained(weights, steps=STEPS):
    """They must be those of one process that runs SGD on all the rows, from rank 0's weights."""
    features, targets, expected = np.concatenate(_FEATURES), np.concatenate(_TARGETS), _WEIGHTS[0]
    for _ in range(steps):
        expected = expected - RATE * 2 * features.T @ (features @ expected - targets) / len(targets)
    same(weights, expected)
