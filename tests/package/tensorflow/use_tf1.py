"""What needs a new process: saved graphs that it did not trace, and TF1's own behaviour."""

import runpy
from pathlib import Path

import pytest
import tensorflow as tf

import hvdbind.tensorflow as hvd
from harness.frameworks import TensorFlowKit
from harness.replicas import checking

HERE = Path(__file__).parent
STORED = HERE.parents[1] / "stored/v1/tensorflow"
STORED_V2 = HERE.parents[1] / "stored/v2/tensorflow"

tf1, fw = tf.compat.v1, TensorFlowKit()
first = hvd.ProcessSet([0])
hvd.init(process_sets=[first])
rank = hvd.rank()
RESULTS = {
    "allreduce": [8, 12],
    "allgather": [1, 2, 3, 4],
    "broadcast": [3, 4],
    "alltoall": [1 + rank, 3 + rank],
    "reducescatter": [3 + rank],
}


def check_the_second_releases_saved_model():
    model = tf.saved_model.load(str(STORED_V2 / "model"))
    results = model.compiled(tf.constant([[1, 2], [3, 4]][rank], tf.float32))
    assert {name: result.numpy().tolist() for name, result in results.items()} == RESULTS
    assert model.compiled_gradient(tf.constant(2.0 * rank)) == 1
    for _ in range(2):
        model.train(tf.constant(rank + 1.0))
    assert model.weight.numpy() == 1 - 6


def check_the_second_releases_checkpoint():
    with tf.Graph().as_default(), tf1.Session() as session:
        weight = tf1.get_variable("weight", initializer=1.0)
        plain = tf1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=2)
        train = optimizer.minimize(weight * (rank + 1))
        tf1.train.Saver().restore(session, str(STORED_V2 / "session/passes"))
        for _ in range(2):
            session.run(train)
        assert session.run(weight) == -3 - 6


def check_the_first_releases_collectives():
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(str(STORED / "collectives.meta"))
        expected = {**RESULTS, **({} if rank else {"subset": [1, 2]})}
        for name, values in expected.items():
            fw.check(session.run(f"{name}_result:0", {"own:0": [[1, 2], [3, 4]][rank]}), values)
        assert session.run("join_result:0") in (0, 1)


def check_the_first_releases_training():
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(str(STORED / "training.meta"))
        session.run("init")
        for _ in range(2):
            session.run("train", {"slope:0": 2 * rank})
        assert session.run(tf1.global_variables()[0]) == 1 - 0.5 - 0.75


def check_a_graph_that_only_rank_0_has_built():
    with tf.Graph().as_default():
        if rank == 0:
            weight = tf1.get_variable(
                "weight", initializer=tf1.placeholder(tf.float32, [], "start")
            )
            loss = weight * tf.cast(hvd.rank_op() + hvd.size_op(), tf.float32)
            optimizer = hvd.DistributedOptimizer(tf1.train.GradientDescentOptimizer(1.0))
            tf.group(optimizer.minimize(loss), name="train")
        saved = hvd.broadcast_object(tf1.train.export_meta_graph().SerializeToString())
    with checking("error"), tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(tf1.MetaGraphDef.FromString(saved))
        (weight,) = tf1.global_variables()
        session.run(weight.initializer, {"start:0": 10})
        for _ in range(4):
            session.run("train")
        assert session.run(weight) == 0
        session.run(weight.initializer, {"start:0": rank})
        with pytest.raises(tf.errors.FailedPreconditionError, match="differ: parameter 'weight:0'"):
            for _ in range(8):
                session.run("train")


is_native = hvd.engine_name() != "horovod"  # whose graphs hold Horovod's own ops
if is_native:
    check_the_second_releases_saved_model()
tf1.disable_v2_behavior()
if is_native:
    check_the_second_releases_checkpoint()
    check_the_first_releases_collectives()
    check_the_first_releases_training()
check_a_graph_that_only_rank_0_has_built()

with checking("error"):
    training = runpy.run_path(str(HERE / "test_optimizer.py"))
    training["test_a_v1_optimizer_with_the_broadcast_hook"](hvd, fw)
    training["test_a_v1_optimizer_with_local_passes"](hvd, fw)
graphs = runpy.run_path(str(HERE / "test_graph.py"))
graphs["test_cond_and_while_loop"](hvd, fw, "session")
graphs["test_gradients_by_hand"](hvd, fw, "session")
print("all checks passed")
