"""Gradients that are not finite, with DistributedTrainer and DistributedOptimizer."""

import math
import re

import mxnet as mx
import pytest

from harness.replicas import all_logged, blame, checking_finite

pytestmark = pytest.mark.min_ranks(2)
both_kinds = pytest.mark.parametrize("kind", ["trainer", "optimizer"])


def train(hvd, kind, values):
    """Each value is the last rank's gradient of `second` in one step. Returns the weights."""
    weights = [mx.gluon.Parameter(name, shape=(2,)) for name in ("first", "second")]
    for weight in weights:
        weight.initialize(mx.init.Zero())
    sgd = mx.optimizer.SGD(learning_rate=1.0)
    sgd.aggregate_num = 1  # so that each weight is updated by itself
    if kind == "trainer":
        trainer = hvd.DistributedTrainer(weights, sgd)
    else:
        trainer = mx.gluon.Trainer(weights, hvd.DistributedOptimizer(sgd), kvstore=None)
    for value in values:
        with mx.autograd.record():
            own = value if hvd.rank() == hvd.size() - 1 else 1.0
            loss = weights[0].data() + weights[1].data() * own
        loss.backward()
        trainer.step(1)
    return [weight.data().asnumpy()[0] for weight in weights]


@both_kinds
@pytest.mark.parametrize("good_steps", [0, 4])
def test_one_warning(hvd, kind, good_steps):
    with checking_finite("warn") as messages:
        train(hvd, kind, [1.0] * good_steps + [math.nan, 1.0, math.inf, 1.0])
    (message,) = all_logged(hvd, messages)
    assert blame(hvd, "second") in message


@both_kinds
def test_error(hvd, kind):
    text = re.escape(blame(hvd, "second"))
    with checking_finite("error"), pytest.raises(FloatingPointError, match=text):
        train(hvd, kind, [1.0, math.inf])


@both_kinds
def test_skip(hvd, kind):
    before = hvd.skipped_steps()
    with checking_finite("skip"):
        assert train(hvd, kind, [1.0, math.nan, 1.0]) == pytest.approx([-2.0, -2.0])
    assert hvd.skipped_steps() == before + 1
