"""Opens what test_copies.py has just saved, and then what earlier releases stored."""

import pickle
import sys
from pathlib import Path

import numpy as np

from harness.keras_training import assert_same_weights, library, make_model

STORED = Path(__file__).parents[2] / "stored/v1/keras"

sys.modules["hvdbind"] = sys.modules["horovod"] = None
keras, is_3 = library()
version = 3 if is_3 else 2


def unpickle(path):
    return pickle.loads(path.read_bytes())


optimizer = keras.models.load_model("digits.keras").optimizer
assert isinstance(optimizer, keras.optimizers.Adam) and optimizer.iterations.numpy() > 100
assert all(variable.numpy().any() for variable in optimizer.variables)
model = unpickle(Path("model.pickle"))
assert model.optimizer.learning_rate.numpy() == 0.25
assert_same_weights(model, make_model(), 0)

if not is_3 and keras.__name__ != "tf_keras":
    sys.exit()  # Keras 2.15 cannot open the files of a later Keras

for model in [
    opening(folder / f"trained{version}{suffix}")
    for folder in (STORED, STORED.parent.with_name("v2") / "keras")
    for opening, suffix in [(keras.models.load_model, ".keras"), (unpickle, ".pickle")]
]:
    assert model.get_weights()[0].item() == -1.25
    assert (model.optimizer.iterations.numpy(), model.optimizer.variables[-1].numpy()) == (2, -0.75)

if keras.backend.backend() == "tensorflow":
    del sys.modules["hvdbind"]
    layer = unpickle(STORED / f"layer_class{version}.pickle")
    assert layer is sys.modules["hvdbind.tensorflow"].SyncBatchNormalization
    with keras.utils.custom_object_scope({"SyncBatchNormalization": layer}):
        models = [keras.models.load_model(STORED / f"normalizing{version}.keras")]
        models += [unpickle(STORED / "normalizing3.pickle")] if is_3 else []
    for model in models:
        assert isinstance(model.layers[-1], layer)
        np.testing.assert_allclose(model(np.array([[3.0]])), [[8]], rtol=1e-6)
