"""The exceptions that users catch."""

from __future__ import annotations

DIFFERENCE = "The replicas differ: "  # starts a ReplicasDiffer, as a graph passes on only text
NOT_FINITE = "A gradient is not finite: "  # likewise, for a FloatingPointError


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagreed, or one that it needs is gone."""


class ReplicasDiffer(HorovodInternalError):
    """The ranks' weights or learning rates differ. A reset would only hide that."""


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are about to join or leave. `commit` raises it, and `elastic.run` catches it.

    `skip_sync` has no effect in an elastic job, since any reset may bring a worker that has no
    state.
    """

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Horovod was built against another version of a framework than the installed one."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(
            f"Horovod was built against {name} {installed_version}, but {version} is installed. "
            "Rebuild Horovod, or start the job with hvdrun, which does not need it."
        )
        self.name = name
        self.version = version
        self.installed_version = installed_version
