"""Every minor version that the docs promise, and what a compiled collective must do on it."""

from __future__ import annotations

from typing import NamedTuple

from environments import Environment, Layer
from outcomes import BREAKS_GRAPH, IN_CALLBACK, IN_GRAPH, REFUSED, TURNED_OFF

TORCH_MINORS = range(1, 17)
TENSORFLOW_MINORS = range(15, 23)
KERAS_MINORS = range(17)
JAX_MINORS = range(10, 13)

# conda-forge's builds of torch are small, but it lacks some, and has others only with MKL.
_TORCH_FROM_PYPI = (2, 11, 15, 16)
_TORCH_WITH_MKL = (12, 14)
_KERAS_NEEDS = (
    "absl-py", "h5py", "markdown-it-py", "mdurl", "namex", "optree", "packaging",
    "pygments", "rich",
)  # fmt: skip


class Row(NamedTuple):
    name: str
    environment: Environment
    program: str  # a module beside this one, or a file in examples/
    compiled: str | None = None
    layer: Layer | None = None
    variables: tuple = ()
    as_unknown: bool = False  # the binding is told of a version that does not exist yet


def _torch(minor):
    name, version = f"torch-2.{minor}", f"2.{minor}.*"
    others = ("setuptools", "numpy<2") if minor < 3 else ("setuptools",)
    if minor in _TORCH_FROM_PYPI:
        return Environment(name, pypi=(f"torch=={version}", *others))
    build = "cpu_mkl*" if minor in _TORCH_WITH_MKL else "cpu_generic*"
    python = "3.13" if minor == 14 else "3.11"
    return Environment(name, python, conda=(f"pytorch={version}={build}", *others))


def _tensorflow(minor):
    packages = [f"tensorflow-cpu==2.{minor}.*"]
    if minor > 15:
        packages += [f"tf_keras==2.{minor}.*", "dm-tree"]  # the second is for Keras 3.0
    if minor == 18:
        packages.append("scikit-learn")
    return Environment(f"tensorflow-2.{minor}", pypi=tuple(packages))


def _jax(minor):
    packages = (f"jax==0.{minor}.*", "optax", "keras", "scikit-learn")
    return Environment(f"jax-0.{minor}", "3.11" if minor == 10 else "3.13", pypi=packages)


def _torch_row(minor):
    compiled = IN_GRAPH if minor >= 10 else BREAKS_GRAPH
    return Row(f"torch-2.{minor}", _torch(minor), "use_torch", compiled)


def _tensorflow_row(minor):
    compiled = IN_GRAPH if minor >= 18 else REFUSED
    variables = (("TF_USE_LEGACY_KERAS", "1"),) if minor > 15 else ()
    return Row(
        f"tensorflow-2.{minor}", _tensorflow(minor), "use_tensorflow", compiled, None, variables
    )


def _jax_row(minor):
    return Row(f"jax-0.{minor}", _jax(minor), "use_jax", IN_GRAPH)


def _keras_row(minor, environment, compiled, needs=()):
    name = f"keras-3.{minor}-on-{environment.name}"
    layer = Layer(name, (f"keras==3.{minor}.*", *needs))
    backend = environment.name.split("-")[0]
    return Row(name, environment, "use_keras", compiled, layer, (("KERAS_BACKEND", backend),))


def _keras_rows():
    """Each minor on a TensorFlow of its time, and the ends of the range on the other backends."""
    for minor in KERAS_MINORS:
        tensorflow = 16 if minor < 5 else 18 if minor < 14 else TENSORFLOW_MINORS[-1]
        yield _keras_row(minor, _tensorflow(tensorflow), IN_GRAPH if minor >= 7 else TURNED_OFF)
    yield _keras_row(0, _torch(1), TURNED_OFF, (*_KERAS_NEEDS, "dm-tree", "ml-dtypes<0.5"))
    yield _keras_row(KERAS_MINORS[-1], _torch(13), TURNED_OFF, (*_KERAS_NEEDS, "ml-dtypes"))
    yield _keras_row(KERAS_MINORS[-1], _jax(JAX_MINORS[-1]), IN_GRAPH)


def _as_unknown(row, compiled):
    name = f"{row.name.split('-')[0]}-unknown"
    return row._replace(name=name, compiled=compiled, as_unknown=True)


ROWS = [
    *map(_torch_row, TORCH_MINORS),
    _as_unknown(_torch_row(TORCH_MINORS[-1]), BREAKS_GRAPH),
    *map(_tensorflow_row, TENSORFLOW_MINORS),
    _as_unknown(_tensorflow_row(TENSORFLOW_MINORS[-1]), REFUSED),
    *_keras_rows(),
    *map(_jax_row, JAX_MINORS),
    _as_unknown(_jax_row(JAX_MINORS[-1]), IN_CALLBACK),
    Row("example-keras", _tensorflow(18), "keras_digits.py"),
    Row("example-jax", _jax(JAX_MINORS[-1]), "jax_digits.py"),
]
