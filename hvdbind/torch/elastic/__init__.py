"""Elastic training for torch."""

from hvdbind.common.basics import init as init
from hvdbind.common.basics import shutdown as shutdown
from hvdbind.common.elastic import ObjectState, State, run
from hvdbind.common.elastic import run_fn as run_fn
from hvdbind.torch.elastic.sampler import ElasticSampler
from hvdbind.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
