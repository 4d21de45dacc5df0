"""Gluon, with parameters whose initialisation is deferred to the first batch.

hvdrun -np 2 python examples/mxnet_digits.py
"""

import digits
import mxnet as mx
from mxnet import gluon

import hvdbind.mxnet as hvd

hvd.init()
train_x, train_y, test_x, test_y = digits.load(hvd.rank(), hvd.size())
mx.random.seed(hvd.rank())
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(128, "relu"), gluon.nn.Dense(10))
net.initialize(mx.init.Xavier())
parameters = net.collect_params()
hvd.broadcast_parameters(parameters, root_rank=0)
trainer = hvd.DistributedTrainer(parameters, "adam", {"learning_rate": 0.005 * hvd.size()})

batches = mx.io.NDArrayIter(train_x, train_y, batch_size=32)
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
for _ in range(20):
    batches.reset()
    for batch in batches:
        with mx.autograd.record():
            loss = cross_entropy(net(batch.data[0]), batch.label[0])
        loss.backward()
        trainer.step(32)

accuracy = (net(mx.nd.array(test_x)).asnumpy().argmax(1) == test_y).mean()
digits.report(hvd, accuracy, [parameter.data().asnumpy() for parameter in parameters.values()])
