"""Which of hvdbind's modules stands for each of Horovod's. Paths leave out the package's name."""

from __future__ import annotations

import importlib.util

_PACKAGES = (
    *("torch", "tensorflow", "keras", "mxnet", "numpy", "jax"),
    *("common", "data", "runner", "ray", "spark"),
)
# Those that have another path here, with everything below them.
MOVED = {
    "common.util": "compat.common_util",
    "runner.common": "compat.runner_common",
    "runner.elastic": "compat.runner_elastic",
    "runner.launch": "compat.runner",
    "runner.util": "compat.runner_util",
    "spark.runner": "spark",
    "tensorflow.util": "compat.tensorflow_util",
}
_LACKING = {
    "": "_keras",
    "ray.": "adapter driver_service",
    "runner.": "driver gloo_run http js_run mpi_run run_task task task_fn",
    "runner.common.": "service",
    "runner.common.util.": "codec config_parser host_hash hosts network safe_shell_exec settings "
    "tiny_shell_exec",
    "runner.elastic.": "constants driver registration rendezvous settings worker",
    "runner.util.": "cache lsf network remote streams",
    "spark.": "common conf data_loaders driver gloo_run keras lightning mpi_run tensorflow torch",
    "tensorflow.": "data gradient_aggregation gradient_aggregation_eager",
}
LACKING = {parent + name for parent, names in _LACKING.items() for name in names.split()}

_REMEDIES = {
    "spark": "Horovod's Spark estimators are not provided yet. Train with horovod.spark.run.",
    "tensorflow.data": "Its compute_service is not provided yet. Use TensorFlow's data service.",
}


def ours(path: str) -> str | None:
    """The full name of our module, if there is one."""
    if path.partition(".")[0] not in _PACKAGES or path in LACKING:
        return None
    for old, new in MOVED.items():
        if f"{path}.".startswith(f"{old}."):
            path = new + path.removeprefix(old)
    try:
        return f"hvdbind.{path}" if importlib.util.find_spec(f"hvdbind.{path}") else None
    except ModuleNotFoundError:  # its parent is no package here
        return None


def explain_lack(path: str) -> str:
    remedies = (text for start, text in _REMEDIES.items() if path.startswith(start))
    remedy = next(remedies, "It is one of Horovod's inner parts, so it needs the real Horovod.")
    return f"hvdbind is standing in for Horovod, and has nothing like horovod.{path}. {remedy}"
