"""The replica check for tapes and TF1 optimizers, in eager code, functions and sessions."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tensorflow as tf

from harness.inputs import process_sets
from harness.replicas import checking
from hvdbind.contract.errors import ReplicasDiffer

tf1 = tf.compat.v1
pytestmark = pytest.mark.min_ranks(2)
every_kind = pytest.mark.parametrize("kind", ["eager", "function", "session"])


class Training:
    """Two weights and a table. A session uses a TF1 optimizer, and the other kinds use tapes."""

    def __init__(self, hvd, kind, offset=0.0, rate=0.1, local=False, name="second", **options):
        self.hvd, self.session = hvd, tf1.get_default_session()
        starts = {"first": [1.0, 2.0], name: [3.0 + offset], "table": [[4.0], [5.0]]}
        self.weights = [tf.Variable(start, name=name) for name, start in starts.items()]
        self.local, self.options = self.weights[1:2] * local, options
        if kind != "session":
            self.step = tf.function(self._step) if kind == "function" else self._step
            return
        optimizer = hvd.DistributedOptimizer(tf1.train.GradientDescentOptimizer(rate), **options)
        for weight in self.local:
            optimizer.register_local_var(weight)
        train = optimizer.minimize(self._loss(), var_list=self.weights)
        self.session.run([tf1.global_variables_initializer(), tf1.local_variables_initializer()])
        self.step = lambda: self.session.run(train)

    def _loss(self):
        first, second, table = self.weights
        total = tf.reduce_sum(first) + second[0] + tf.gather(table, [self.hvd.rank() % 2])
        return tf.reduce_sum(total) * (self.hvd.rank() + 1.0)

    def _step(self):
        with self.hvd.DistributedGradientTape(tf.GradientTape(), **self.options) as tape:
            loss = self._loss()
        for weight in self.local:
            tape.register_local_source(weight)
        for weight, grad in zip(self.weights, tape.gradient(loss, self.weights)):
            weight.assign_sub(0.1 * tf.convert_to_tensor(grad))

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def evaluate(self, result):
        return self.session.run(result) if self.session else result

    def broadcast(self, root):
        self.evaluate(self.hvd.broadcast_variables(self.weights, root))

    def distinct(self):
        """How many values each weight has among the ranks."""
        values = (np.asarray(value).tobytes() for value in self.evaluate(self.weights))
        return [len(set(self.hvd.allgather_object(value))) for value in values]


@contextmanager
def training(hvd, kind, mode="error", **options):
    with ExitStack() as stack:
        messages = stack.enter_context(checking(mode))
        if kind == "session":
            stack.enter_context(tf.Graph().as_default())
            stack.enter_context(tf1.Session())
        made = Training(hvd, kind, **options)
        made.messages = messages
        yield made


def differing(text="parameter 'second:0' has one value on rank"):
    return pytest.raises(tf.errors.FailedPreconditionError, match=f"The replicas differ: .*{text}")


@every_kind
@pytest.mark.parametrize("case", ["plain", "options", "sum"])
def test_a_small_difference_is_an_error_on_every_rank(hvd, kind, case):
    options = {
        "options": {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 3.3},
        "sum": {"op": hvd.Sum, "groups": 2},
    }.get(case, {})
    offset = 2.0**-10 * (hvd.rank() == 1)
    with training(hvd, kind, offset=offset, **options) as job, differing() as caught:
        job.run(3)
    assert "and another on rank 1" in caught.value.message
    assert "differs by up to 0.00098" in caught.value.message
    assert isinstance(caught.value, ReplicasDiffer) == (kind == "eager")


@every_kind
def test_a_late_difference_is_reported_once_and_training_goes_on(hvd, kind):
    with training(hvd, kind, "warn", name=kind) as job:
        job.run(20)
        assert not any(hvd.allgather_object(job.messages))
        job.evaluate(job.weights[1].assign_add([float(hvd.rank())]))
        job.run(50)
        (message,) = [text for own in hvd.allgather_object(job.messages) for text in own]
        assert f"parameter '{kind}:0'" in message and "missing broadcast" in message
        assert job.distinct() == [1, hvd.size(), 1]


@every_kind
def test_off_on_one_rank_is_off_for_all(hvd, kind):
    with training(hvd, kind, "error" if hvd.rank() else "off", offset=hvd.rank()) as job:
        job.run(4)
        assert job.distinct() == [1, hvd.size(), 1]


@every_kind
def test_rounding_is_no_alarm_and_does_not_hide_a_later_drift(hvd, kind):
    with training(hvd, kind, offset=2.0**-21 * hvd.rank()) as job:
        job.run(6)
        assert job.distinct() == [1, hvd.size(), 1]
        job.evaluate(job.weights[2].assign_add([[0], [0.25 * (hvd.rank() == 1)]]))
        with differing("Parameter 'table:0' differs by up to 0.25"):
            job.run(10)


def test_the_learning_rate_of_a_v1_optimizer(hvd):
    with training(hvd, "session", rate=0.1 / (hvd.rank() + 1)) as job, differing("learning rate"):
        job.run(3)


@every_kind
def test_a_broadcast_after_the_first_step_and_local_variables_are_no_alarm(hvd, kind):
    with training(hvd, kind, offset=hvd.rank()) as job:
        job.run(1)
        job.broadcast(0)
        job.run(4)
        assert job.distinct() == [1, 1, 1]
    with training(hvd, kind, offset=hvd.rank(), local=True) as job:
        job.run(4)
        assert job.distinct() == [1, hvd.size(), 1]


@every_kind
def test_after_a_join_only_a_difference_that_remains_is_an_alarm(hvd, kind):
    with training(hvd, kind, sparse_as_dense=True) as job:
        job.run(10 + 3 * hvd.rank())
        job.broadcast(int(job.evaluate(hvd.join())))
        job.run(4)
        assert job.distinct() == [1, 1, 1]
        job.run(3 * hvd.rank())
        job.evaluate(hvd.join())
        with differing("parameter 'first:0'"):
            job.run(3)


@every_kind
@pytest.mark.min_ranks(3)
def test_only_the_members_of_a_process_set_compare(hvd, kind):
    with process_sets(hvd, [1, 2]) as (pair,):
        with training(hvd, kind, offset=hvd.rank() == 0, process_set=pair) as job:
            job.run(4)
            assert job.distinct() == [2, 2, 2]
        with training(hvd, kind, offset=hvd.rank(), process_set=pair) as job:
            if pair.included():
                with differing("on rank 1 and another on rank 2"):
                    job.run(3)
        hvd.barrier()


@pytest.mark.native
@pytest.mark.parametrize("passes", [1, 2])
def test_adasum_compares_the_weights_from_before_its_local_steps(hvd, passes):
    options = {"op": hvd.Adasum, "backward_passes_per_step": passes}
    with training(hvd, "session", **options) as job:
        job.run(6 * passes)
        assert job.distinct() == [1, 1, 1]
    with training(hvd, "session", offset=hvd.rank(), **options) as job, differing():
        job.run(3 * passes)


def test_sources_that_are_not_trained_may_differ(hvd, fw):
    weight, own = tf.Variable(1.0), tf.constant(hvd.rank() + 1.0)
    average = tf.Variable(own, trainable=False)
    with checking("error"):
        for _ in range(4):
            with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Max) as tape:
                tape.watch(own)
                loss = weight * own
            weight.assign_sub(tape.gradient(loss, [weight, own, average])[0])
    fw.check(weight, 1 - 4 * hvd.size())


def test_a_finalized_graph_needs_no_local_initializer_and_no_feed_of_its_rate(hvd, fw):
    with checking("error"), tf.Graph().as_default() as graph, tf1.Session() as session:
        weight, rate = tf1.Variable(0.0), tf1.placeholder(tf.float32, [])
        plain = tf1.train.GradientDescentOptimizer(rate / 2)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum)
        towers = [optimizer.compute_gradients(weight * slope)[0][0] for slope in (1, hvd.rank())]
        train = optimizer.apply_gradients([(tf.add_n(towers), weight)])
        graph.finalize()
        session.run(weight.initializer)
        for _ in range(4):
            summed = sum(session.run(towers))
            session.run(train, {rate: 2})
        assert summed == sum(range(hvd.size() + 1)) and session.run(weight) == -4 * summed
