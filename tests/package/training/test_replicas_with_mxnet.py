"""The replica check for DistributedTrainer and DistributedOptimizer."""

import copy
import time

import mxnet as mx
import pytest

from harness.inputs import process_sets
from harness.replicas import checking
from hvdbind.contract.errors import ReplicasDiffer

pytestmark = pytest.mark.min_ranks(2)
both_kinds = pytest.mark.parametrize("kind", ["trainer", "optimizer"])


class Training:
    def __init__(self, hvd, kind, offset=0.0, **options):
        self.hvd = hvd
        starts = {"first": 1.0, "second": 3.0 + offset}
        self.weights = [mx.gluon.Parameter(name, shape=(2,)) for name in starts]
        for weight, start in zip(self.weights, starts.values()):
            weight.initialize(mx.init.Constant(start))
        self.make_trainer(kind, **options)

    def make_trainer(self, kind, **options):
        hvd, sgd = self.hvd, mx.optimizer.SGD(learning_rate=0.1)
        sgd.aggregate_num = 1  # so that each weight is updated by itself
        if kind == "trainer":
            self.trainer = hvd.DistributedTrainer(self.weights, sgd, **options)
        else:
            wrapped = hvd.DistributedOptimizer(sgd, **options)
            self.trainer = mx.gluon.Trainer(self.weights, wrapped, kvstore=None)

    def run(self, steps, update=None):
        for _ in range(steps):
            with mx.autograd.record():
                loss = sum(weight.data() for weight in self.weights) * (self.hvd.rank() + 1)
            loss.backward()
            (update or self.trainer.step)(1)

    def broadcast(self, root):
        self.hvd.broadcast_parameters({weight.name: weight for weight in self.weights}, root)

    def distinct(self):
        """How many values each weight has among the ranks."""
        values = (weight.data().asnumpy().tobytes() for weight in self.weights)
        return [len(set(self.hvd.allgather_object(value))) for value in values]


def differing(text):
    return pytest.raises(ReplicasDiffer, match=f"The replicas differ: .*{text}")


@both_kinds
@checking("error")
def test_a_difference_is_an_error_on_every_rank(hvd, kind):
    options = {"compression": hvd.Compression.fp16} if kind == "trainer" else {}
    job = Training(hvd, kind, hvd.rank() == 1, gradient_predivide_factor=3.3, **options)
    with differing("'second' has one value on rank.* and another on rank 1.* by up to 1,"):
        job.run(3)


@both_kinds
@checking("error")
def test_rounding_is_no_alarm(hvd, kind):
    job = Training(hvd, kind, 2.0**-21 * hvd.rank())
    job.run(6)
    assert job.distinct() == [1, hvd.size()]


@both_kinds
def test_a_late_change_of_one_ranks_rate_is_reported_once(hvd, kind):
    with checking("warn") as messages:
        job = Training(hvd, kind)
        job.run(20)
        assert not any(hvd.allgather_object(messages))
        rate = {"trainer": 1, "optimizer": 2}[kind]  # as equal messages are logged only once
        job.trainer.set_learning_rate(rate if hvd.rank() else 0.1)
        job.run(50)
    (message,) = [text for own in hvd.allgather_object(messages) for text in own]
    assert "the learning rate has one value on rank 0" in message


@both_kinds
def test_off_on_one_rank_is_off_for_all(hvd, kind):
    with checking("error" if hvd.rank() else "off"):
        job = Training(hvd, kind, hvd.rank())
    job.run(4)
    assert job.distinct() == [1, hvd.size()]


@both_kinds
@checking("error")
def test_a_broadcast_after_the_first_step_is_no_alarm(hvd, kind):
    job = Training(hvd, kind, hvd.rank())
    job.run(1)
    job.broadcast(0)
    job.run(4)
    assert job.distinct() == [1, 1]


@both_kinds
@pytest.mark.native
@checking("error")
def test_after_a_join_only_a_difference_that_remains_is_an_alarm(hvd, kind):
    job = Training(hvd, kind)
    job.run(40 * hvd.rank())
    job.broadcast(hvd.join())
    job.run(40)
    assert job.distinct() == [1, 1]
    job.run(hvd.rank())
    hvd.join()
    with differing("parameter 'first'"):
        job.run(5)


@both_kinds
@pytest.mark.min_ranks(3)
@checking("error")
def test_only_the_members_of_a_process_set_compare(hvd, kind):
    with process_sets(hvd, [1, 2]) as (pair,):
        job = Training(hvd, kind, hvd.rank() == 0, process_set=pair)
        job.run(4)
        assert job.distinct() == [2, 2]
        if pair.included():
            with differing("on rank 1 and another on rank 2"):
                Training(hvd, kind, hvd.rank(), process_set=pair).run(3)
        hvd.barrier()


@checking("error")
def test_an_update_is_an_alarm_only_if_its_gradients_were_never_reduced(hvd):
    job = Training(hvd, "trainer")

    def by_hand(batch_size):
        hvd.grouped_allreduce_([weight.grad() for weight in job.weights])
        job.trainer.update(batch_size)

    job.run(4, by_hand)
    assert job.distinct() == [1, 1]
    with differing("parameter 'first'"):
        job.run(8, job.trainer.update)


@both_kinds
@checking("off")  # or the new trainer would first read the weights, which waits for the old one
def test_a_new_trainer_may_follow_one_whose_step_is_still_in_flight(hvd, kind):
    job = Training(hvd, kind)
    job.run(2)
    time.sleep(0.2 * hvd.rank())
    job.run(1)
    job.make_trainer(kind)
    job.run(2)
    expected = 1 - 5 * 0.1 * (hvd.size() + 1) / 2
    assert job.weights[0].data().asnumpy().tolist() == pytest.approx([expected] * 2, abs=1e-6)


@both_kinds
@checking("error")
def test_a_trainer_that_has_checked_can_be_copied(hvd, kind):
    job = Training(hvd, kind)
    job.run(3)
    job.weights, job.trainer = copy.deepcopy((job.weights, job.trainer))
    for weight in job.weights:
        weight.data().attach_grad()
        weight._grad = [weight.data().grad]
    job.run(3)
    assert job.distinct() == [1, 1]
