"""tensorpack's HorovodTrainer, on a TF1 graph, against gradient descent in NumPy."""

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf
from tensorpack import FeedInput, HorovodTrainer, ModelDesc, TrainConfig, launch_train_with_config
from tensorpack.callbacks import CallbackFactory
from tensorpack.dataflow import DataFromList

tf.disable_v2_behavior()
tensorflow.global_variables = tf.global_variables  # its trainer looks for this where TF1 had it
trainer = HorovodTrainer()
rank = trainer.hvd.rank()
ROWS = np.random.default_rng(0).normal(size=(2, 3, 5, 4))  # rank, step, row, column


class Model(ModelDesc):
    def inputs(self):
        return [tf.TensorSpec([None, 4], tf.float64, "rows")]

    def build_graph(self, rows):
        self.weights = tf.get_variable("weights", initializer=np.full((3, 1), 1.0 + rank))
        return tf.reduce_mean(
            (tf.matmul(rows[:, :3], self.weights) - rows[:, 3:]) ** 2, name="loss"
        )

    def optimizer(self):
        return tf.train.GradientDescentOptimizer(0.1)


model, batches = Model(), DataFromList([[rows] for rows in ROWS[rank]], shuffle=False)
config = TrainConfig(
    model=model, data=FeedInput(batches), max_epoch=1, extra_callbacks=[], monitors=[]
)
found = []
config.callbacks = [CallbackFactory(trigger=lambda _: found.append(model.weights.eval()))]
config.callbacks[0].chief_only = False
launch_train_with_config(config, trainer)

expected = np.ones((3, 1))
for step in range(3):
    rows = ROWS[:, step].reshape(-1, 4)
    expected -= 0.1 * 2 * rows[:, :3].T @ (rows[:, :3] @ expected - rows[:, 3:]) / len(rows)
np.testing.assert_allclose(found[0], expected, rtol=1e-6)
print("all checks passed")
