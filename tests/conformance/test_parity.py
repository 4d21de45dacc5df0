"""Our public names and signatures against those of the installed Horovod."""

import importlib
import inspect
import re

import pytest

pytestmark = pytest.mark.horovod

MODULES = {
    "torch": [
        *["torch", "torch.mpi_ops", "torch.functions", "torch.compression", "torch.optimizer"],
        *["torch.elastic", "torch.elastic.state", "torch.elastic.sampler"],
    ],
    "tensorflow": [
        *["tensorflow", "tensorflow.mpi_ops", "tensorflow.functions", "tensorflow.compression"],
        *["keras", "keras.callbacks", "tensorflow.keras", "tensorflow.keras.callbacks"],
        *["tensorflow.elastic", "keras.elastic", "tensorflow.keras.elastic"],
    ],
    "mxnet": ["mxnet", "mxnet.mpi_ops", "mxnet.functions", "mxnet.compression"],
}
# What Horovod's modules import for their own use.
INTERNAL = re.compile(
    "Horovod(All|Broad|Group|Reduce)|MPI_|LocalGradientAggregationHelper|check_installed_version|gpu_available"
    "|.*average_backwards_compatibility.*|.*num_rank.*|split_list|vars_to_refs|refs_to_vars"
    "|is_version_greater_equal_than|dll_path"
)


def public_names(module):
    """What a package exports, or a module defines."""
    own = "horovod" if hasattr(module, "__path__") else module.__name__
    for name, value in vars(module).items():
        home = getattr(value, "__module__", "horovod")
        imported = inspect.ismodule(value) or not str(home).startswith(own)
        if not (name.startswith("_") or imported or INTERNAL.match(name)):
            yield name


def parameters(function):
    """Names and defaults. A default that is not plain data is compared by its type's name."""

    def plain(value):
        if isinstance(value, (int, float, str, type(None))):
            return value
        return getattr(value, "__name__", type(value).__name__)

    found = inspect.signature(function).parameters.values()
    return [
        (p.name, plain(p.default)) for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def differences(name, theirs, ours):
    if ours is None:
        yield f"{name} is missing"
    elif isinstance(theirs, int):
        if theirs != ours:
            yield f"{name} is {ours}, not {theirs}"
    elif inspect.isclass(theirs) and issubclass(theirs, BaseException):
        if not issubclass(ours, theirs.__bases__):
            yield f"{name} has another base"
    elif callable(theirs):
        expected = parameters(theirs)
        found = parameters(ours)[: len(expected)]  # we may take more, and require less
        optional = {name for name, default in expected if default != "_empty"}
        if [(n, d if n in optional else "_empty") for n, d in found] != expected:
            yield f"{name} takes {found}, not {expected}"
        for member in vars(theirs) if inspect.isclass(theirs) else ():
            if not member.startswith("_") and not hasattr(ours, member):
                yield f"{name}.{member} is missing"


def test_names_and_signatures(framework):
    problems, compared = [], 0
    for path in MODULES[framework]:
        theirs, ours = (importlib.import_module(f"{p}.{path}") for p in ("horovod", "hvdbind"))
        for name in public_names(theirs):
            compared += 1
            problems += differences(
                f"{path}.{name}", getattr(theirs, name), getattr(ours, name, None)
            )
    assert compared > 40
    assert not problems, "\n".join(problems)


def test_the_keywords_of_run():
    import horovod

    from hvdbind.compat import runner

    assert not list(differences("run", horovod.run, runner.run))
