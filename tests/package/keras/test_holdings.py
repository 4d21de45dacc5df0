"""A broadcast, a sync and a rollback carry all the state of a model and its optimizers."""

import types

import numpy as np
import pytest

from harness.keras_training import (
    STEPS,
    assert_same_weights,
    compiled,
    data,
    fit,
    library,
    on_each_keras,
    rate_of,
)
from hvdbind.common.elastic import run_fn

pytestmark = pytest.mark.min_ranks(2)


def as_list(value):
    keras, is_3 = library()
    return np.array(keras.ops.convert_to_numpy(value) if is_3 else value).tolist()


def on_tensorflow():
    return library()[0].backend.backend() == "tensorflow"


def optimizer_kinds():
    keras, is_3 = library()
    return [keras.optimizers] if is_3 else [keras.optimizers, keras.optimizers.legacy]


def hoarder():
    """A layer with every kind of state, which `fill` sets from a number."""
    keras, is_3 = library()

    class Hoarder(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            dtypes = ["bool", "int32", "bfloat16"]
            self.own = [
                self.add_weight(shape=[], dtype=dtype, initializer="zeros", trainable=False)
                for dtype in dtypes
            ]
            self.dropout = keras.layers.Dropout(0.5)
            if is_3:
                self.seeds = keras.random.SeedGenerator(0)
            if on_tensorflow():
                import tensorflow as tf

                self.text = tf.Variable("", trainable=False)
                self.generator = tf.random.Generator.from_seed(0)
                self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
            elif keras.backend.backend() == "torch":
                import torch

                self.norm = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(1, affine=False))

        def call(self, inputs):
            return inputs

        def fill(self, number):
            for variable, value in zip(self.own, [number % 2 == 1, number, float(number)]):
                variable.assign(value)
            if is_3:
                self.seeds.state.assign([number, number])
            if on_tensorflow():
                self.text.assign("text" * number)
                self.generator.reset_from_seed(number)
                self.table.remove(self.table.export()[0])
                self.table.insert([f"key{number}"], np.array([number], "int64"))
            elif hasattr(self, "norm"):
                self.norm.module.running_mean.fill_(number)

        def contents(self):
            held = [*self.own, *([self.seeds.state] if is_3 else [])]
            if on_tensorflow():
                held += [self.text, self.generator.state, *self.table.export()]
            elif hasattr(self, "norm"):
                held.append(self.norm.module.running_mean)
            return list(map(as_list, held))

    return Hoarder()


@pytest.mark.parametrize("how", ["broadcast", "sync", "restore"])
def test_every_kind_of_a_layers_state_is_carried(hvd, how):
    keras, _ = library()
    layer, expected = hoarder(), hoarder()
    model = keras.Sequential([keras.Input([4]), layer, keras.layers.Dense(2)])
    compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), model)
    layer.fill(1 + hvd.rank())
    if how == "broadcast":
        broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        fit(model, [hvd.rank()], STEPS, callbacks=[broadcast])
    elif how == "sync":
        hvd.elastic.KerasState(model).sync()
    else:
        state = hvd.elastic.KerasState(model, helper=types.SimpleNamespace(model=model))
        layer.fill(4)
        state.restore()
        assert state.helper.model is model
    expected.fill(1 + hvd.rank() * (how == "restore"))
    assert layer.contents() == expected.contents()


def test_what_a_layer_has_adapted_to_is_broadcast(hvd):
    keras, _ = library()

    def adapted(rank):
        layers = [keras.layers.Normalization()]
        layers[0].adapt(data([rank])[0])
        if on_tensorflow():
            import tensorflow as tf

            vocabulary = np.roll([-2, 0, 1], rank).tolist()
            layers += [keras.layers.IntegerLookup(vocabulary=vocabulary, output_mode="count")]
            layers.insert(1, keras.layers.Lambda(lambda x: tf.cast(x, "int64")))
        return keras.Sequential([keras.Input([4]), *layers, keras.layers.Dense(2)])

    model, inputs = adapted(hvd.rank()), data([9])[0]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    expected = hvd.broadcast_object(model.predict_on_batch(inputs))
    fit(model, [hvd.rank()], STEPS, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    np.testing.assert_allclose(model.predict_on_batch(inputs), expected, 1e-6)


@on_each_keras
@pytest.mark.parametrize("how", ["broadcast", "sync", "restore"])
def test_training_goes_on_with_the_roots_rate_moments_average_and_loss_scale(hvd, how):
    keras, is_3 = library()

    def build(kinds, wrap):
        average = {"use_ema": True, "ema_momentum": 0.5} if kinds is keras.optimizers else {}
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            wrap(kinds.Adam(0.1, **average)), dynamic_growth_steps=2
        )
        return compiled(optimizer)

    def advance(model):
        for _ in range(3):
            model.train_on_batch(*data([9]))
        model.optimizer.learning_rate = rate_of(model) / 2

    def scale_of(model):
        return as_list(model.optimizer.dynamic_scale if is_3 else model.optimizer.loss_scale)

    for kinds in optimizer_kinds():
        model, alone = build(kinds, lambda plain: plain), build(kinds, lambda plain: plain)
        advance(alone)
        if hvd.rank() == 0 or how == "restore":
            advance(model)
        rate_of(model)  # for which a legacy optimizer makes some of its variables
        hvd.DistributedOptimizer(model.optimizer.inner_optimizer)
        if how == "sync":
            hvd.elastic.KerasState(model).sync()
        elif how == "restore":
            state = hvd.elastic.KerasState(model)
            advance(model)
            state.restore()
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)] * (how == "broadcast")
        fit(model, [hvd.rank()], STEPS, callbacks=callbacks)
        fit(alone, range(hvd.size()), STEPS)
        assert_same_weights(model, alone, 1e-4)
        assert (scale_of(model), rate_of(model)) == (2**17, pytest.approx(0.05))


@on_each_keras
def test_a_models_second_optimizer_is_part_of_its_state(hvd):
    keras, _ = library()
    model = compiled(keras.optimizers.SGD(0.1))
    model.critic_optimizer = second = keras.optimizers.SGD(1.0, 0.5)
    bias = model.layers[-1].bias

    def step():
        before = np.array(as_list(bias))
        second.apply_gradients([(bias * 0 + 1, bias)])
        return (before - as_list(bias))[0]

    state = hvd.elastic.KerasState(model)
    step()
    state.restore()
    assert step() == pytest.approx(1)

    if hvd.rank():
        model.critic_optimizer = second = keras.optimizers.SGD(1.0, 0.5)
    state.sync()
    assert step() == pytest.approx(1.5)


@on_each_keras
@pytest.mark.parametrize("how", ["subclass", "replaced method", "sync"])
def test_local_tables_and_their_momentum_stay_on_their_rank(hvd, how):
    """Merlin's callback finds its tables, whose sizes differ, only when the first batch ends."""
    keras, _ = library()
    ours = hvd.callbacks.BroadcastGlobalVariablesCallback

    def on_batch_end(self, batch, logs=None):
        self.register_local_var(table.embeddings)
        ours.on_batch_end(self, batch, logs)

    for kinds in optimizer_kinds():
        start = keras.initializers.Constant(hvd.rank() + 1.0)
        table = keras.layers.Embedding(1 + hvd.rank(), 1, embeddings_initializer=start)
        model = keras.Sequential([keras.Input([], dtype="int32"), table])
        optimizer = hvd.PartialDistributedOptimizer(
            kinds.SGD(1.0, 0.5), local_layers=table, scale_local_gradients=False
        )
        compiled(optimizer, model, "mae")
        callback = type("Sparing", (ours,), {"on_batch_end": on_batch_end})(0)
        if how == "replaced method":
            callback = ours(0)
            callback.on_batch_end = types.MethodType(on_batch_end, callback)
        sign = 1 if hvd.rank() else -1
        for _ in range(2):
            batch = np.zeros(1, "int32"), np.full((1, 1), sign * 99.0)
            model.fit(*batch, verbose=0, callbacks=[callback] * (how != "sync"))
            if how == "sync":
                hvd.elastic.KerasState(model).sync()
        assert table.get_weights()[0][0, 0] == hvd.rank() + 1 + sign * 2.5


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        *(
            pytest.param(case, marks=pytest.mark.frameworks("keras-torch"))
            for case in ["passes", "the program skips"]
        ),
    ],
)
def test_an_interrupted_fit_goes_on_as_if_undisturbed(hvd, case):
    keras, is_3 = library()
    passes = 2 if case == "passes" else 1

    def sgd():
        return keras.optimizers.SGD(0.1, 0.5, use_ema=case == "plain", ema_momentum=0.5)

    def counting():
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=100)
        swaps = case == "plain" and is_3
        return [plateau, keras.callbacks.SwapEMAWeights(True)] if swaps else [plateau]

    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    model = compiled(hvd.DistributedOptimizer(sgd(), **options))
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    interruptions = [(1, 2 if passes > 1 else 1), (2, STEPS - 1)]

    def interrupt(batch, logs):
        if interruptions[:1] == [(state.epoch, batch)]:
            state.on_hosts_updated(0, interruptions.pop(0))

    def train(state):
        callbacks = [
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            keras.callbacks.LambdaCallback(on_batch_end=interrupt),
            *counting(),
        ]
        if case == "the program skips" and state.batch:
            rest = (rows[3 * (state.batch + 1) :] for rows in data([hvd.rank()]))
            epochs = {"initial_epoch": state.epoch, "epochs": state.epoch + 1}
            model.fit(*rest, 3, shuffle=False, verbose=0, callbacks=callbacks, **epochs)
        fit(model, [hvd.rank()], initial_epoch=state.epoch, epochs=4, callbacks=callbacks)

    run_fn(train, lambda: None)(state)
    alone = compiled(sgd())
    undisturbed = [] if case == "the program skips" else counting()
    fit(alone, range(hvd.size()), passes, epochs=4, callbacks=undisturbed)
    assert not interruptions and state.epoch == 4
    assert_same_weights(model, alone)
