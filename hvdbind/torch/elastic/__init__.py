"""Elastic training for torch."""

from hvdbind.common.elastic import ObjectState, State, run
from hvdbind.torch.elastic.sampler import ElasticSampler
from hvdbind.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
