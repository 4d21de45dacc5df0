"""`sync_hosts_every` in Keras. Run it with --engine gloo --ranks 1+2 too."""

import pickle
import warnings

import numpy as np
import pytest

from harness.keras_training import library
from harness.local_steps import (
    DILOCO,
    INNER_MOMENTUM,
    LOCAL_SGD,
    RATE,
    Simulation,
    batch,
    bytes_on_the_links,
    host_of,
    initial_weights,
    run_with_a_death,
)
from harness.programs import VARIANTS
from harness.replicas import checking, checking_finite

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def only_keras_3(request):
    if ("keras-2" in request.node.name) != ("keras_2" in request.node.name):
        pytest.skip("it is for the other Keras")


def sgd(**options):
    return library()[0].optimizers.SGD(RATE, INNER_MOMENTUM, **options)


def linear(optimizer, mode="quickest", **options):
    keras, _ = library()
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, **options)])
    model.set_weights(initial_weights())
    if mode == "quickest":  # JAX compiles each op of an eager step
        mode = "jit" if keras.backend.backend() == "jax" else "eager"
    model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "jit")
    return model


def fit(hvd, model, batches, **options):
    x, y = map(np.concatenate, zip(*(batch(number, hvd.rank()) for number in batches)))
    model.fit(x, y, batch_size=3, shuffle=False, verbose=0, **options)
    return model.get_weights()


def train(hvd, model, batches, scale=1.0):
    for number in batches:
        x, y = batch(number, hvd.rank())
        model.train_on_batch(x * scale, y)
    return model.get_weights()


@pytest.mark.parametrize("mode", ["eager", "graph", "jit"])
@checking("error")
def test_fit_follows_the_simulation(hvd, slots, mode):
    keras, _ = library()
    if keras.backend.backend() == "torch" and mode != "eager":
        pytest.skip("its steps are never compiled")
    options = LOCAL_SGD if mode == "eager" else DILOCO
    model, expected = (
        linear(hvd.DistributedOptimizer(sgd(), **options), mode),
        Simulation(slots, **options),
    )

    class Following(keras.callbacks.Callback):
        def on_train_batch_end(self, number, logs=None):
            expected.train(1)
            if number == 4:
                optimizer.sync_hosts()
                expected.sync_hosts()
            expected.check(self.model.get_weights(), hvd.rank())

    optimizer = model.optimizer
    optimizer.sync_hosts()  # before there is anything to exchange
    for seed, batches in [(1, range(9)), (2, range(9, 12))]:
        model.set_weights(initial_weights(seed))
        expected.load(initial_weights(seed))
        weights = fit(hvd, model, batches, callbacks=[Following()])
        expected.sync_hosts().check(weights, hvd.rank())
    assert model.jit_compile == (mode == "jit")
    assert len(set(hvd.allgather_object(weights[0].tobytes()))) == 1


@checking("error")
def test_with_every_step_it_is_ordinary_training(hvd):
    model = linear(hvd.DistributedOptimizer(sgd(), sync_hosts_every=1))
    model.set_weights(initial_weights(hvd.rank()))
    weights = fit(
        hvd, model, range(4), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    )
    Simulation([hvd.size()]).train(4).check(weights, 0)


@pytest.mark.min_ranks(2)
@checking("error")
def test_an_exchange_compares_the_weights_of_all_ranks(hvd):
    model = linear(hvd.DistributedOptimizer(sgd(), **LOCAL_SGD))
    model.optimizer.build(model.trainable_variables)
    model.set_weights(initial_weights(hvd.rank()))
    with pytest.raises(Exception, match="replicas differ"):
        model.optimizer.sync_hosts()


def test_passes_and_compression(hvd, slots):
    options = {"backward_passes_per_step": 2, "compression": hvd.Compression.fp16, **DILOCO}
    model = linear(hvd.DistributedOptimizer(sgd(), **options), "graph")
    expected = Simulation(slots, passes=2, **DILOCO).train(4).sync_hosts()
    expected.check(fit(hvd, model, range(8)), hvd.rank(), 1e-2)


@pytest.mark.parametrize("by", ["check", "outer scaler", "inner scaler"])
def test_a_step_that_one_host_skips_still_counts(hvd, slots, by):
    scaled = library()[0].optimizers.LossScaleOptimizer
    with checking_finite("skip" if by == "check" else "off"):
        optimizer = hvd.DistributedOptimizer(
            scaled(sgd()) if by == "inner scaler" else sgd(), **DILOCO
        )
        model = linear(scaled(optimizer) if by == "outer scaler" else optimizer)
        train(hvd, model, range(2))
        train(hvd, model, [2], scale=np.nan if hvd.rank() == hvd.size() - 1 else 1.0)
        train(hvd, model, [3])
        model.optimizer.sync_hosts()
    expected = Simulation(slots, **DILOCO).train(2).train(1, skipping=[len(slots) - 1]).train(1)
    expected.sync_hosts().check(model.get_weights(), hvd.rank())


@pytest.mark.parametrize("scaled", [False, True])
def test_files_and_copies_keep_the_round(hvd, slots, scaled):
    keras, _ = library()
    wrap = keras.optimizers.LossScaleOptimizer if scaled else lambda optimizer: optimizer
    model = linear(wrap(hvd.DistributedOptimizer(sgd(), **DILOCO)))
    path, plain_path = f"own{hvd.rank()}.keras", f"plain{hvd.rank()}.weights.h5"
    train(hvd, model, range(4))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping variable loading")
        model.save(path)
        plain = keras.models.load_model(path)
        copies = [hvd.load_model(path, **DILOCO), pickle.loads(pickle.dumps(model))]
        plain.save_weights(plain_path)
        model.load_weights(plain_path)
    assert int(getattr(plain.optimizer, "inner_optimizer", plain.optimizer).iterations) == 4
    for copy in copies:
        copy.run_eagerly = model.run_eagerly
        Simulation(slots, **DILOCO).train(7).check(train(hvd, copy, range(4, 7)), hvd.rank())
    outer = getattr(model.optimizer, "inner_optimizer", model.optimizer).outer_optimizer
    assert not any(variable.numpy().any() for variable in outer.variables)


def test_a_constraint_holds_after_the_outer_step(hvd):
    optimizer = hvd.DistributedOptimizer(sgd(), sync_hosts_every=1, outer_lr=3.0)
    kernel, _ = train(hvd, linear(optimizer, kernel_constraint="non_neg"), [0])
    assert kernel.min() == 0 < kernel.max()


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_sparse_gradients(hvd, slots, mode):
    keras, _ = library()
    model = keras.Sequential(
        [keras.Input([], dtype="int32"), keras.layers.Embedding(hvd.size(), 1)]
    )
    model.set_weights([np.ones((hvd.size(), 1))])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.25), sync_hosts_every=2)
    model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=False)
    model.fit(np.int32([hvd.rank()] * 2), np.zeros((2, 1)), batch_size=1, verbose=0)
    # Only its own host moves a rank's row.
    sizes = np.array([slots[host_of(rank, slots)] for rank in range(hvd.size())])
    expected = 1 - (1 - (1 - 0.5 / sizes) ** 2) * sizes / hvd.size()
    np.testing.assert_allclose(model.get_weights()[0][:, 0], expected, atol=1e-6)


def test_what_is_refused(hvd):
    for inner, options, words in [
        (sgd(), {"op": hvd.Sum}, r"op=Sum\. Use hvd\.Average"),
        (sgd(), {"process_set": hvd.ProcessSet([0])}, "cannot go with a process_set"),
        (sgd(use_ema=True), {}, "cannot go with use_ema"),
        (sgd(gradient_accumulation_steps=2), {}, "Use backward_passes_per_step"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(inner, **options, **DILOCO)
    model = linear(hvd.DistributedOptimizer(sgd(), **DILOCO))
    with pytest.raises(ValueError, match="cannot go with local variables"):
        model.optimizer.register_local_var(model.weights[0])
    ordinary = linear(hvd.DistributedOptimizer(model.optimizer))
    Simulation([hvd.size()]).train(2).check(fit(hvd, ordinary, range(2)), 0)
    ordinary.optimizer.sync_hosts()


def test_keras_2_and_tf1_refuse(hvd):
    import tensorflow as tf

    import hvdbind.tensorflow

    for optimizer in (sgd(), tf.compat.v1.train.GradientDescentOptimizer(RATE)):
        with pytest.raises(ValueError, match="do not take sync_hosts_every"):
            hvdbind.tensorflow.DistributedOptimizer(optimizer, **DILOCO)


@pytest.mark.min_ranks(2)
def test_join_is_refused(hvd):
    model = linear(hvd.DistributedOptimizer(sgd(), **DILOCO), "graph")
    if hvd.rank() < hvd.size() - 1:
        with pytest.raises(Exception, match=r"called join\(\) while others"):
            train(hvd, model, range(3))
    hvd.join()


@pytest.mark.engines("gloo")
def test_the_bytes_on_the_link_fall(hvd, slots):
    if len(slots) == 1:
        pytest.skip("there is no link")
    keras, every = library()[0], 8

    def run(**options):
        model = keras.Sequential([keras.Input([500]), keras.layers.Dense(400, None, True, "zeros")])
        model.compile(hvd.DistributedOptimizer(sgd(), **options), "mse")
        rows = np.random.default_rng(hvd.rank()).normal(size=(3 * every, 900))
        model.fit(rows[:, :500], rows[:, 500:], batch_size=1, verbose=0)

    ordinary = bytes_on_the_links(hvd, run)
    local = bytes_on_the_links(hvd, lambda: run(**{**DILOCO, "sync_hosts_every": every}))
    assert 0.9 * every <= ordinary / local <= 1.1 * every


@pytest.mark.engines("gloo")  # on one host it would cost two jobs for each backend
@pytest.mark.parametrize("resuming", [False, True])
def test_a_commit_keeps_the_round(programs, request, framework, resuming):
    source = """
        import keras, hvdbind.keras as hvd
        from harness.elastic import die_if_due
        from harness.local_steps import *
        hvd.init()
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
        model.set_weights(initial_weights())
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(RATE, INNER_MOMENTUM), **DILOCO)
        model.compile(optimizer, "mse")
        state = hvd.elastic.KerasState(model, step=0)

        @hvd.elastic.run
        def train(state):
            first = state.step
            while state.step < 8:
                die_if_due(state.step)
                model.train_on_batch(*batch(state.step, hvd.rank()))
                state.step += 1
                state.commit()
            optimizer.sync_hosts()
            return model.get_weights(), first

        check_survivor(hvd, *train(state))
        """
    run_with_a_death(programs, request, source, resuming, **VARIANTS.get(framework, {}))
