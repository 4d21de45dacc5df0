"""The path by which MXNet optimizer states of the first stored format name this class."""

from hvdbind.training.rules import GradientRule

__all__ = ["GradientRule"]
