"""`hvdbind.keras.elastic`, where `horovod.tensorflow.keras` has it."""

from hvdbind.keras.elastic import *  # noqa: F403
from hvdbind.keras.elastic import __all__ as __all__
