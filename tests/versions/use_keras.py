"""The checks of one Keras 3 on one backend."""

import sys
import warnings

import checks
import keras
import keras_fit
from outcomes import IN_GRAPH, TURNED_OFF, Outcome

import hvdbind.keras as hvd


def check_collectives():
    own = [hvd.rank() + 1.0] * 2
    checks.same(hvd.allreduce(own), [1.5, 1.5])
    checks.same(hvd.allgather(own), [1, 1, 2, 2])
    checks.same(hvd.broadcast(own, 1), [2, 2])
    checks.same(hvd.reducescatter(own, op=hvd.Sum), [3])


def check():
    check_collectives()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        model = keras_fit.check_training(hvd, keras, jit_compile=True)
    backend = sys.modules[keras.backend.backend()]
    versions = f"Keras {keras.__version__}, {backend.__name__} {backend.__version__}"
    if model.jit_compile:
        return Outcome(versions, IN_GRAPH)
    (message,) = [text for each in heard if "hvdbind has turned" in (text := str(each.message))]
    return Outcome(versions, TURNED_OFF, message)
