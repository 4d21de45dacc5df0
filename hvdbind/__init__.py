"""Horovod's API on today's frameworks. Importing this package loads no framework."""

from hvdbind.bootstrap.placement import topology
from hvdbind.compat import stored
from hvdbind.compat.alias import alias_horovod
from hvdbind.contract.engine import Topology
from hvdbind.runner.function import run

__all__ = ["Topology", "__version__", "alias_horovod", "run", "topology"]
__version__ = "0.2.0"

stored.find_moved_modules()
