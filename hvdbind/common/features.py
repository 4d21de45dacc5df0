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
    job.current()
    if not mpi_enabled():
        raise ValueError("MPI is not enabled in this job. Check mpi_enabled() first.")
    return bool(_ask("mpi_threads_supported"))


def mpi_enabled() -> bool:
    return bool(_ask("mpi_enabled"))


def gloo_enabled() -> bool:
    return bool(_ask("gloo_enabled"))


def mpi_built() -> bool:
    return bool(_ask("mpi_built"))


def gloo_built() -> bool:
    return bool(_ask("gloo_built"))


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    return int(_ask("nccl_built"))


def ddl_built() -> bool:
    return bool(_ask("ddl_built"))


def ccl_built() -> bool:
    return bool(_ask("ccl_built"))


def cuda_built() -> bool:
    return bool(_ask("cuda_built"))


def rocm_built() -> bool:
    return bool(_ask("rocm_built"))
