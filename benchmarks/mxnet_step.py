"""One rank of the MXNet training benchmark: 24 dense layers of width 384, 64 rows, SGD."""

from __future__ import annotations

import sys
from types import ModuleType

import mxnet as mx
from mxnet import gluon
from timing import ALONE, Work, compare_steps, start_hvd


def build(peer: str, hvd: ModuleType) -> tuple[Work, Work]:
    net = gluon.nn.HybridSequential()
    net.add(*[gluon.nn.Dense(384, "tanh", in_units=384) for _ in range(24)])
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    parameters = net.collect_params()
    trainer = (gluon.Trainer if peer == ALONE else hvd.DistributedTrainer)(parameters, "sgd")
    mx.random.seed(hvd.rank() + 1)
    inputs, targets = mx.nd.random.normal(shape=(2, 64, 384))

    def step() -> None:
        with mx.autograd.record():
            loss = ((net(inputs) - targets) ** 2).mean()
        loss.backward()
        trainer.step(1)
        mx.nd.waitall()

    return step, lambda: sum(float(p.data().asnumpy().sum(dtype="f8")) for p in parameters.values())


if __name__ == "__main__":
    compare_steps(start_hvd(sys.argv[1], "mxnet"), sys.argv[1:], build)
