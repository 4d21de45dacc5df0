"""Wrote the files beside it, at commit cf0d3b5 and with TensorFlow 2.22.

hvdrun -np 2 python write.py
"""

import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

import hvdbind.tensorflow as hvd

tf1 = tf.compat.v1
hvd.init()


def accumulating():
    plain = tf1.train.GradientDescentOptimizer(1.0)
    return hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=2)


class Model(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(1.0)
        optimizer = accumulating()

        @tf.function(input_signature=[tf.TensorSpec([])])
        def train(slope):
            optimizer.minimize(lambda: self.weight * slope, var_list=[self.weight])

        self.train = train

    @tf.function(input_signature=[tf.TensorSpec([2])], jit_compile=True)
    def compiled(self, own):
        hvd.barrier()
        return {
            "allreduce": hvd.allreduce(own, op=hvd.Sum, prescale_factor=2.0),
            "allgather": hvd.allgather(own),
            "broadcast": hvd.broadcast(own, 1),
            "alltoall": hvd.alltoall(own),
            "reducescatter": hvd.reducescatter(tf.cast(own, tf.int32), op=hvd.Max),
        }

    @tf.function(input_signature=[tf.TensorSpec([])], jit_compile=True)
    def compiled_gradient(self, slope):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = self.weight * slope
        return tape.gradient(loss, self.weight)


with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(Model(), folder)
    if hvd.rank() == 0:
        shutil.copytree(folder, "model", ignore=shutil.ignore_patterns("fingerprint.pb", "assets"))

with tf.Graph().as_default(), tf1.Session() as session:
    weight = tf1.get_variable("weight", initializer=1.0)
    loss = weight * tf1.placeholder(tf.float32, [], "slope")
    train = tf.group(accumulating().minimize(loss), name="train")
    session.run(tf1.global_variables_initializer())
    for _ in range(2):
        session.run(train, {"slope:0": 1})
    if hvd.rank() == 0:
        Path("session").mkdir()
        tf1.train.Saver().save(session, "session/passes", write_meta_graph=False, write_state=False)
