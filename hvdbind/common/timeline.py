"""Recording a trace of the job's ops."""

from __future__ import annotations

import os

from hvdbind.common import job


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Adds this rank to a trace for Perfetto. Only Horovod has cycles to mark."""
    job.connected().engine.start_timeline(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    job.connected().engine.stop_timeline()
