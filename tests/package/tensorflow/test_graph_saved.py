"""Graphs that are saved, and opened again."""

import sys
from pathlib import Path

import pytest
import tensorflow as tf

from harness.inputs import total
from harness.programs import launcher


class Model(tf.Module):
    def __init__(self, hvd, passes):
        self.weight = tf.Variable(1.0)
        plain = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=passes)

        @tf.function(input_signature=[tf.TensorSpec([])])
        def train(slope):
            optimizer.minimize(lambda: self.weight * slope, var_list=[self.weight])

        self.train = train

        @tf.function
        def add_up(own):
            rows = hvd.alltoall(hvd.allgather(own[None]))
            return tf.reduce_mean(hvd.allreduce(hvd.broadcast(rows, 0) * 0 + rows, op=hvd.Sum))

        self.add_up = add_up.get_concrete_function(tf.TensorSpec([]))

    @tf.function(input_signature=[tf.TensorSpec([])])
    def serve(self, inputs):
        return {"outputs": inputs * self.weight}


@pytest.mark.parametrize("passes", [1, 2])
def test_a_saved_model_may_have_functions_with_collectives(hvd, fw, passes):
    model, own, path = Model(hvd, passes), tf.constant(hvd.rank() + 1.0), f"saved{hvd.rank()}"
    for _ in range(passes):
        model.train(own)
    tf.saved_model.save(model, path, signatures=model.serve)
    loaded = tf.saved_model.load(path)
    served = loaded.signatures["serving_default"](tf.constant(2.0))
    fw.check(served["outputs"], 2 * (1 - passes * total(hvd)))
    fw.check(loaded.add_up(own), total(hvd))
    for _ in range(passes):
        loaded.train(own)
    fw.check(loaded.weight, 1 - 2 * passes * total(hvd))


def test_a_meta_graph_may_have_local_passes(hvd):
    tf1 = tf.compat.v1
    with tf.Graph().as_default():
        plain = tf1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=2)
        optimizer.minimize(tf1.Variable(0.0) * (hvd.rank() + 1))
        saved = tf1.train.export_meta_graph()
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(saved)
        session.run(tf1.global_variables_initializer())
        for _ in range(2):
            session.run(tf1.get_collection(tf1.GraphKeys.TRAIN_OP))
        assert session.run(tf1.global_variables()[0]) == -2 * total(hvd)


def test_a_new_job_with_tf1_behaviour(programs):
    program = Path(__file__).with_name("use_tf1.py")
    ran = programs.run([*launcher(programs.engine, 2), sys.executable, program])
    assert ran.stdout.count("all checks passed") == 2
