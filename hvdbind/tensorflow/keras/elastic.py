"""`hvdbind.keras.elastic`, with the states that `horovod.tensorflow.keras` has beside it."""

from __future__ import annotations

from typing import Any

from hvdbind.keras import elastic as _elastic
from hvdbind.keras.elastic import *  # noqa: F403
from hvdbind.tensorflow.elastic import TensorFlowState

__all__ = ["TensorFlowKerasState", "TensorFlowState"]
__all__ += _elastic.__all__


class TensorFlowKerasState(_elastic.KerasState):
    """A KerasState with the arguments of `horovod.tensorflow`.

    `backend` has no effect: Keras itself gives the session of a TF1 model.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        self.backend = backend
        super().__init__(model, optimizer, **kwargs)
