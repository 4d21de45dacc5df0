"""Horovod's questions about libraries, answered for the engine that runs or would run the job."""

from __future__ import annotations

from typing import Any

from hvdbind import engines
from hvdbind.common import job
from hvdbind.common.extension import imported_frameworks


def _ask(query: str) -> Any:
    if job.running:
        return job.running.engine.feature(query)
    return engines.feature(imported_frameworks, query)


def mpi_threads_supported() -> bool:
    """Returns whether several threads may call MPI. Raises ValueError unless MPI is enabled."""
    job.current()
    if not mpi_enabled():
        raise ValueError("MPI is not enabled in this job. Check mpi_enabled() first.")
    return bool(_ask("mpi_threads_supported"))


def mpi_enabled() -> bool:
    """Returns whether the job runs on MPI."""
    return bool(_ask("mpi_enabled"))


def gloo_enabled() -> bool:
    """Returns whether the job runs on Gloo."""
    return bool(_ask("gloo_enabled"))


def mpi_built() -> bool:
    """Returns whether Horovod was built with MPI, or the native engine finds mpi4py and MPI."""
    return bool(_ask("mpi_built"))


def gloo_built() -> bool:
    """Returns whether Horovod was built with Gloo, or the native engine finds torch's Gloo."""
    return bool(_ask("gloo_built"))


def nccl_built() -> int:
    """Returns the version code of Horovod's NCCL. It is 0 on the native engine."""
    return int(_ask("nccl_built"))


def ddl_built() -> bool:
    """Returns whether Horovod was built with DDL. It is False on the native engine."""
    return bool(_ask("ddl_built"))


def ccl_built() -> bool:
    """Returns whether Horovod was built with oneCCL. It is False on the native engine."""
    return bool(_ask("ccl_built"))


def cuda_built() -> bool:
    """Returns whether Horovod was built with CUDA. It is False on the native engine."""
    return bool(_ask("cuda_built"))


def rocm_built() -> bool:
    """Returns whether Horovod was built with ROCm. It is False on the native engine."""
    return bool(_ask("rocm_built"))
