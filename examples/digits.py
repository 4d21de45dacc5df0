"""The data and the closing report that most of the examples share."""

from types import ModuleType

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load(rank: int, size: int) -> list[np.ndarray]:
    """This rank's share of the training images and labels, then all of the test ones.

    The shares are equal, so that every rank takes the same number of steps.
    """
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    train_x, test_x, train_y, test_y = train_test_split(
        images, labels, test_size=0.2, random_state=0
    )
    share = slice(rank, len(train_x) // size * size, size)
    return [train_x[share], train_y[share], test_x, test_y]


def report(hvd: ModuleType, accuracy: float, weights: list[np.ndarray]) -> None:
    identical = len(set(hvd.allgather_object(b"".join(w.tobytes() for w in weights)))) == 1
    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks on the {hvd.engine_name()} engine")
        print(f"test accuracy: {accuracy:.1%}")
        print(f"replicas identical: {identical}")
