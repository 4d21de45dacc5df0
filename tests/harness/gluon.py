"""Gluon parameters of one element, whose values are easy to follow."""

import mxnet as mx


def weight_of(name="weight", start=0, **options):
    weight = mx.gluon.Parameter(name, shape=(1,), **options)
    weight.initialize(mx.init.Constant(start))
    return weight


def values(weights):
    return [weight.data().asscalar() for weight in weights]
