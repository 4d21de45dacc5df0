"""`from hvdbind.ray import RayExecutor` in place of `from horovod.ray import RayExecutor`."""

import importlib.util

if not importlib.util.find_spec("ray"):
    raise ImportError("hvdbind.ray needs Ray, which is not installed. Run: pip install 'ray>=2.9'")

from hvdbind.ray.elastic import ElasticRayExecutor
from hvdbind.ray.runner import RayExecutor
from hvdbind.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
