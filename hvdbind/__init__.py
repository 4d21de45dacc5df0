"""Horovod's API on today's frameworks. Importing this package loads no framework."""

from hvdbind.runner.function import run

__all__ = ["__version__", "run"]
__version__ = "0.1.0"
