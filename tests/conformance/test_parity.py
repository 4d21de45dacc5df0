"""Our public names and signatures against those of the installed Horovod."""

import importlib
import inspect

import pytest

pytestmark = pytest.mark.horovod

MODULES = {
    "torch": ["torch", "torch.mpi_ops", "torch.functions", "torch.compression", "torch.optimizer"],
}
# Horovod's names that we lack, and why.
MISSING = {
    "start_timeline": "no timeline yet",
    "stop_timeline": "no timeline yet",
}
# What Horovod's modules import for their own use.
INTERNAL = {
    "check_installed_version",
    "get_average_backwards_compatibility_fun",
    "gpu_available",
    "handle_average_backwards_compatibility",
    "num_rank_is_power_2",
    "HorovodAllgather",
    "HorovodAllreduce",
    "HorovodAlltoall",
    "HorovodBroadcast",
    "HorovodGroupedAllgather",
    "HorovodGroupedAllreduce",
    "HorovodGroupedReducescatter",
    "HorovodReducescatter",
}


def public_names(module):
    """What a package exports, or a module defines."""
    own = "horovod" if hasattr(module, "__path__") else module.__name__
    for name, value in vars(module).items():
        home = getattr(value, "__module__", "horovod")
        imported = inspect.ismodule(value) or not str(home).startswith(own)
        if not (name.startswith("_") or imported or name in INTERNAL or name in MISSING):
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


@pytest.mark.parametrize("framework", list(MODULES))
def test_names_and_signatures(request, framework):
    if framework not in request.config.getoption("--framework", default=framework).split(","):
        pytest.skip(f"not testing {framework}")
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
