"""A training loop of one's own, in a tf.function.

hvdrun -np 2 python examples/tensorflow_digits.py
"""

import digits
import tensorflow as tf

import hvdbind.tensorflow as hvd

hvd.init()
train_x, train_y, test_x, test_y = digits.load(hvd.rank(), hvd.size())
tf.keras.utils.set_random_seed(hvd.rank())
layers = [tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(10)]
model = tf.keras.Sequential([tf.keras.Input([64]), *layers])
optimizer = tf.keras.optimizers.Adam(0.005 * hvd.size())
hvd.broadcast_variables(model.weights, root_rank=0)


@tf.function
def step(images: tf.Tensor, labels: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images)))
    grads = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(grads, model.trainable_weights))


for batch in (
    tf.data.Dataset.from_tensor_slices((train_x, train_y)).shuffle(999).batch(32).repeat(20)
):
    step(*batch)
digits.report(hvd, (model(test_x).numpy().argmax(1) == test_y).mean(), model.get_weights())
