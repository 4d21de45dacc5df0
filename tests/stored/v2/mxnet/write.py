"""Wrote the files beside it, at commit cf0d3b5 and with MXNet 1.9.1: python write.py

Each holds SGD after one step on a gradient of 1, which leaves a velocity of -0.5.
"""

import pickle
from pathlib import Path

import mxnet as mx

import hvdbind.mxnet as hvd

SGD = {"learning_rate": 0.5, "momentum": 0.5}
hvd.init()


def stepped(make_trainer):
    weight = mx.gluon.Parameter("weight", shape=(1,))
    weight.initialize("zeros")
    trainer = make_trainer([weight])
    with mx.autograd.record():
        loss = weight.data() * 1
    loss.backward()
    trainer.step(1)
    return weight, trainer


optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD), gradient_predivide_factor=2.0)
stepped(lambda weights: mx.gluon.Trainer(weights, optimizer))[1].save_states("optimizer.states")
weight, trainer = stepped(lambda weights: hvd.DistributedTrainer(weights, "sgd", SGD))
trainer.save_states("trainer.states")
Path("trainer.pickle").write_bytes(pickle.dumps((weight, trainer)))
