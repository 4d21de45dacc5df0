"""Runs tests on the ranks of real jobs.

A test that takes `hvd` runs on every rank of a job that many tests share. It may also take `fw`,
which makes and reads that framework's tensors. A file is for the framework that ends its name, as
in `test_replicas_with_jax.py`, or else for that of its folder, or else for NumPy. `conformance` is
for each one given by --framework. A test that takes `framework` runs once for each, outside a job.
"""

import importlib.util
import os
import signal
from textwrap import dedent

import pytest

pytest.register_assert_rewrite("harness")

from harness.forks import SERVERS, preloaded  # noqa: E402
from harness.importing import collect_rarely  # noqa: E402
from harness.jobs import OVERLAPS, Plan, SharedJob  # noqa: E402
from harness.network import Network, obstacle  # noqa: E402
from harness.programs import START, UNMET, Programs, require  # noqa: E402

FRAMEWORKS = ["numpy", "torch", "tensorflow", "mxnet", "jax"]
FOLDERS = {name: name for name in [*FRAMEWORKS, "keras", "ray", "spark"]}
FOLDERS.update(elastic="torch", techniques="torch", distributed="sharding")
SIZES = {"shm": "1,2,3,4", "mpi": "2,3", "openmpi": "2,3", "gloo": "2,3", "horovod": "2,3"}


def pytest_addoption(parser):
    parser.addoption("--engine", default="shm", choices=list(SIZES))
    parser.addoption("--framework", help="comma-separated; by default, all that are installed")
    parser.addoption(
        "--ranks", help="comma-separated sizes of shared jobs; 2+1 spans two of six hosts"
    )


def pytest_configure(config):
    collect_rarely()
    config.addinivalue_line("markers", "preloaded(name): the fork server for `programs`, or None")
    # A background command and `nohup` ignore signals, which the programs here would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_unconfigure():
    SERVERS.close()


def frameworks(config):
    if listed := config.getoption("--framework"):
        return listed.split(",")
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    return installed + ["keras"] * ("tensorflow" in installed)


def subject_of(file):
    return file.stem.partition("_with_")[2] or FOLDERS.get(file.parent.name, "numpy")


def frameworks_for(file, config):
    """A name may have a variant after a hyphen, as in keras-torch."""
    subjects = [*FRAMEWORKS, "cuda"] if file.parent.name == "conformance" else [subject_of(file)]
    return [name for name in frameworks(config) if name.partition("-")[0] in subjects]


def pytest_ignore_collect(collection_path, config):
    is_for_others = collection_path.match("test_*.py") and not frameworks_for(
        collection_path, config
    )
    return is_for_others or None


def pytest_generate_tests(metafunc):
    config = metafunc.config
    names = frameworks_for(metafunc.definition.path, config)
    if "framework" in metafunc.fixturenames:
        metafunc.parametrize("framework", names)
    if "hvd" in metafunc.fixturenames:
        engine = config.getoption("--engine")
        sizes = (config.getoption("--ranks") or SIZES[engine]).split(",")
        plans = [Plan(name, engine, size) for size in sizes for name in names]
        metafunc.parametrize("hvd", plans, indirect=True, ids=str)
        if "overlap" in metafunc.fixturenames:
            metafunc.parametrize("overlap", OVERLAPS)


def plan_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("hvd")


def overlaps(plan):
    """Each size of job takes some of the cases, and Horovod the one that it always has."""
    if plan.engine == "horovod":
        return ["early"]
    return {1: ["late"], 2: ["late", "early"]}.get(plan.size, ["mixed"])


def applies(item):
    engine, plan = item.config.getoption("--engine"), plan_of(item)
    if item.get_closest_marker("native" if engine == "horovod" else "horovod"):
        return False
    if any(engine not in mark.args for mark in item.iter_markers("engines")):
        return False
    names = {plan.framework, plan.framework.partition("-")[0]} if plan else None
    if plan and any(names.isdisjoint(mark.args) for mark in item.iter_markers("frameworks")):
        return False
    overlap = plan and item.callspec.params.get("overlap")
    if overlap and overlap not in overlaps(plan):
        return False
    if plan and engine == "horovod":
        for mark in item.iter_markers("not_on_horovod"):
            if plan.framework in mark.args:
                return False
    return not plan or all(plan.size >= mark.args[0] for mark in item.iter_markers("min_ranks"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = sorted(filter(applies, items), key=lambda item: plan_of(item) or ())


def pytest_runtest_logreport(report):
    """Notes what this machine could not run, for the last lines of `make test`."""
    if report.skipped and UNMET in report.longreprtext and (path := os.environ.get("SKIPS")):
        folder, remedy = os.path.dirname(report.fspath), report.longrepr[2].partition(UNMET)[2]
        with open(path, "a") as skips:
            skips.write(f"Some tests in {folder}: {remedy}.\n")


@pytest.fixture(scope="session")
def shared_job(tmp_path_factory):
    job = SharedJob(tmp_path_factory)
    yield job
    job.end()


@pytest.fixture
def hvd(request, shared_job):
    spans_hosts = "+" in request.param.layout
    return shared_job.following(request.param, spans_hosts and request.getfixturevalue("network"))


@pytest.fixture(scope="session")
def network(tmp_path_factory, shared_job):
    require(obstacle())
    with Network(tmp_path_factory.mktemp("network"), 6) as hosts:
        yield hosts
        shared_job.end()  # it may be running on these hosts


@pytest.fixture
def slots():
    """Filled in on the ranks: how many of them each host has."""


@pytest.fixture
def fw():
    """Filled in on the ranks."""


@pytest.fixture
def overlap():
    """A test that uses it runs with overlap off, on, and on for only some ranks."""


def pytest_pyfunc_call(pyfuncitem):
    if not plan_of(pyfuncitem):
        return None
    params = {key: value for key, value in pyfuncitem.callspec.params.items() if key != "hvd"}
    pyfuncitem.funcargs["hvd"].run(pyfuncitem.path, pyfuncitem.originalname, params)
    return True


@pytest.fixture
def programs(request, shared_job, tmp_path):
    """Starts programs of the test's own, as forks that have the file's framework imported.

    The marker `preloaded` names another server, or None for a test that needs new Pythons.
    """
    shared_job.end()  # MPI's ranks spin while they wait, and would slow the test down
    engine, marker = (
        request.config.getoption("--engine"),
        request.node.get_closest_marker("preloaded"),
    )
    usual = preloaded(subject_of(request.path), engine)
    with Programs(tmp_path, engine, marker.args[0] if marker else usual) as started:
        yield started


@pytest.fixture
def job(programs):
    """Runs a program that has NumPy's binding imported."""
    return lambda size, source, **options: programs.job(size, START + dedent(source), **options)
