"""`broadcast_parameters`."""

import copy

import mxnet as mx
import numpy as np
import pytest

from harness.gluon import values, weight_of


@pytest.mark.native
@pytest.mark.parametrize("grad_req", ["write", "add", "null"])
def test_parameters_of_every_dtype_are_broadcast(hvd, grad_req):
    bfloat16 = np.dtype([("bfloat16", np.uint16)])
    dtypes = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool", bfloat16]
    parameters = {}
    for number, dtype in enumerate(dtypes):
        parameter = weight_of(grad_req=grad_req if dtype != "bool" else "null")
        parameter.set_data(mx.nd.array([hvd.rank() == 0]))
        if dtype is bfloat16:
            parameter = mx.nd.amp_cast(parameter.data(), dtype)
        elif dtype == "bool":
            parameter = parameter.data().astype(dtype)
        else:
            parameter.cast(dtype)
        parameters[str(number)] = parameter
    hvd.broadcast_parameters(parameters)
    *arrays, flag, brain = parameters.values()
    assert values(arrays) == [1] * len(arrays) and flag.asnumpy().all()
    assert mx.nd.amp_cast(brain, "float32").asscalar() == 1


def test_a_deferred_broadcast_may_be_repeated_and_copied_while_the_root_has_loaded(hvd):
    def make(value):
        dense = mx.gluon.nn.Dense(1, use_bias=False, prefix="late")
        dense.initialize(mx.init.Constant(value))
        return dense

    ones, resumed, fresh = mx.nd.ones((1, 1)), make(hvd.rank() + 1), make(hvd.rank() + 5)
    if hvd.rank() == 0:
        resumed(ones)
    for _ in range(2):
        hvd.broadcast_parameters(resumed.collect_params())
    assert resumed(ones).asscalar() == 1
    hvd.broadcast_parameters(fresh.collect_params())
    twin = copy.deepcopy(fresh)
    assert [twin(ones).asscalar(), fresh(ones).asscalar()] == [5, 5]
