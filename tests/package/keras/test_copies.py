"""Copies of a distributed model, and files that a new process opens."""

import copy
import os
import pickle
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from harness.examples import run_example
from harness.inputs import process_sets, total
from harness.keras_training import (
    assert_same_weights,
    compiled,
    data,
    library,
    make_model,
    on_each_keras,
)
from harness.programs import TIME_LIMIT

COPIERS = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda original: pickle.loads(pickle.dumps(original)),
}


def stored(release, stem, suffix):
    keras, is_3 = library()
    if not is_3 and keras.__name__ != "tf_keras":
        pytest.skip("Keras 2.15 cannot open the files of a later Keras")
    return Path(__file__).parents[2] / f"stored/{release}/keras/{stem}{3 if is_3 else 2}{suffix}"


def clone(model):
    cloned = library()[0].models.clone_model(model)
    cloned.set_weights(model.get_weights())
    return cloned


@pytest.mark.parametrize("how", [*COPIERS, "clone"])
def test_a_copy_of_a_model_reduces_with_the_same_options(hvd, how):
    keras, is_3 = library()
    if how == "clone" and not is_3:
        pytest.skip("this Keras does not compile a clone")
    model = make_model()
    options = {"op": hvd.Sum, "compression": hvd.Compression.fp16, "groups": [model.weights[:2]]}
    compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), **options), model)
    copied = COPIERS.get(how, clone)(model)
    copied.train_on_batch(*data([hvd.rank()]))
    reference = compiled(keras.optimizers.SGD(0.1 * hvd.size()))
    reference.train_on_batch(*data(range(hvd.size())))
    assert_same_weights(copied, reference, 1e-3)
    assert_same_weights(model, make_model(), 0)


@on_each_keras
@pytest.mark.min_ranks(2)
def test_a_copy_keeps_its_local_variables_and_its_process_set(hvd):
    keras, _ = library()

    def distinct_after_a_step(**options):
        model = make_model()
        local = model.layers[-1] if not options else None
        sgd = keras.optimizers.SGD(0.1)
        compiled(hvd.PartialDistributedOptimizer(sgd, local_layers=local, **options), model)
        copied = copy.deepcopy(model)
        copied.train_on_batch(*data([hvd.rank()]))
        return [len(set(hvd.allgather_object(w.tobytes()))) for w in copied.get_weights()]

    assert distinct_after_a_step() == [1, 1, hvd.size(), hvd.size()]
    with process_sets(hvd, [0]) as (first,):
        assert distinct_after_a_step(process_set=first) == [hvd.size()] * 4


@on_each_keras
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "from_config"])
def test_a_copy_of_an_optimizer_reduces(hvd, how):
    keras, is_3 = library()
    if how == "pickle" and not is_3:
        pytest.skip("this Keras's wrapped optimizers cannot be pickled by themselves")
    sgd = keras.optimizers.SGD if is_3 else keras.optimizers.legacy.SGD  # which can be copied
    optimizer = hvd.DistributedOptimizer(sgd(1.0), op=hvd.Sum)
    copied = COPIERS.get(how, lambda o: type(o).from_config(o.get_config()))(optimizer)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(copied, "mae", run_eagerly=True)
    model.train_on_batch(np.full((1, 1), hvd.rank() + 1.0), np.full((1, 1), -99.0))
    assert model.get_weights()[0].item() == -total(hvd)


@on_each_keras
def test_a_copy_that_has_lost_its_local_variables_says_so(hvd):
    keras, is_3 = library()
    if not is_3:
        pytest.skip("this Keras copies them along")
    model = make_model()
    sgd = keras.optimizers.SGD(0.1)
    copied = copy.deepcopy(hvd.PartialDistributedOptimizer(sgd, local_layers=model.layers[-1]))
    with pytest.raises(ValueError, match="register_local_var"):
        compiled(copied, model).train_on_batch(*data([hvd.rank()]))


@on_each_keras
@pytest.mark.parametrize("suffix", [".keras", ".h5", ""])
def test_a_model_that_keras_itself_has_opened_does_not_train_alone(hvd, suffix):
    keras, is_3 = library()
    if is_3 and suffix != ".keras":
        pytest.skip("this Keras cannot go on training from the older formats")
    batch, path = data([hvd.rank()]), f"opened{hvd.rank()}{suffix}"

    def reopened(optimizer):
        compiled(optimizer, loss=keras.losses.MeanSquaredError()).save(path)
        model = keras.models.load_model(path)
        model.run_eagerly = True
        return model

    reopened(keras.optimizers.SGD(0.1)).train_on_batch(*batch)
    model = reopened(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    model.test_on_batch(*batch)
    model.predict_on_batch(batch[0])
    with pytest.raises(ValueError, match=r"hvd\.load_model") if hvd.size() > 1 else nullcontext():
        copy.deepcopy(model).fit(*batch, verbose=0)
    hvd.DistributedOptimizer(model.optimizer)
    model.train_on_batch(*batch)
    reference = compiled(keras.optimizers.SGD(0.1))
    reference.train_on_batch(*data(range(hvd.size())))
    assert_same_weights(model, reference)
    compiled(keras.optimizers.SGD(0.1), keras.models.load_model(path)).train_on_batch(*batch)


@on_each_keras
@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("release", ["v1", "v2"])
def test_nor_does_one_that_an_earlier_release_has_saved(hvd, release):
    model = library()[0].models.load_model(stored(release, "trained", ".keras"))
    with pytest.raises(ValueError, match=r"hvd\.load_model"):
        model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0)


@on_each_keras
def test_pickles_of_an_earlier_release_go_on_with_their_state_and_their_sum(hvd):
    batch = np.full((1, 1), hvd.rank() + 1.0), np.full((1, 1), -99.0)
    model = pickle.loads(stored("v2", "trained", ".pickle").read_bytes())
    model.train_on_batch(*batch)
    assert model.get_weights()[0].item() == (weight := -1.25 - 0.375 - total(hvd) / 2)
    if library()[1]:
        optimizer = pickle.loads(stored("v2", "optimizer", ".pickle").read_bytes())
        compiled(optimizer, model, "mae").train_on_batch(*batch)
        assert model.get_weights()[0].item() == weight - total(hvd) / 2


def test_a_new_process_opens_the_examples_model_and_those_of_the_first_release(hvd):
    run_example(hvd, "keras_digits.py")
    if hvd.rank() == 0:
        model = compiled(hvd.DistributedOptimizer(library()[0].optimizers.SGD(0.25)))
        Path("model.pickle").write_bytes(pickle.dumps(model))
        program = Path(__file__).with_name("open_saved.py")
        subprocess.run([os.environ["FORKING_PYTHON"], program], check=True, timeout=TIME_LIMIT)
