"""Wrote the files beside it, at commit cf0d3b5: python write.py

It ran with Keras 3.16 and tf_keras 2.22.
"""

import pickle
from pathlib import Path

import keras
import numpy as np
import tf_keras

import hvdbind.keras as hvd

hvd.init()
for version, library in [(3, keras), (2, tf_keras)]:
    # Both steps have a gradient of 1, which leaves a weight of -1.25 and a velocity of -0.75.
    dense = library.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    trained = library.Sequential([library.Input([1]), dense])
    options = {"op": hvd.Sum, "groups": [trained.weights]}
    optimizer = hvd.DistributedOptimizer(library.optimizers.SGD(0.5, 0.5), **options)
    trained.compile(optimizer, "mae", run_eagerly=True)
    trained.fit(np.ones((1, 1)), np.full((1, 1), -99.0), epochs=2, verbose=0)
    trained.save(f"trained{version}.keras")
    Path(f"trained{version}.pickle").write_bytes(pickle.dumps(trained))

optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5), op=hvd.Sum)
Path("optimizer3.pickle").write_bytes(pickle.dumps(optimizer))
