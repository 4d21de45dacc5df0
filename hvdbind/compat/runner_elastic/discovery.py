"""`horovod.runner.elastic.discovery`: what an elastic executor's `settings.discovery` can be."""

from __future__ import annotations

from collections.abc import Mapping

from hvdbind.runner.discovery import run_script
from hvdbind.runner.hosts import decode_hosts

SCRIPT_SECONDS = 30


class HostDiscovery:
    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots on each host that the job may use now."""
        raise NotImplementedError


class HostDiscoveryScript(HostDiscovery):
    """Runs a shell command that prints hosts. One that it gives without slots has `slots`."""

    def __init__(self, discovery_script: str, slots: int | None) -> None:
        self._script, self._slots = discovery_script, slots or 1

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Raises RuntimeError if the command fails, and ValueError if its list cannot be read."""
        try:
            output = run_script(self._script, SCRIPT_SECONDS)
        except OSError as error:
            raise RuntimeError(f"The discovery script failed: {error}") from None
        return dict(decode_hosts(output, self._slots))


class FixedHosts(HostDiscovery):
    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        self._slots = dict(host_slots)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return self._slots
