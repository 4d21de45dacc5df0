"""What a user asks of a launcher."""

from __future__ import annotations

from typing import NamedTuple

from hvdbind.contract import settings
from hvdbind.runner.hosts import Host


class Elasticity(NamedTuple):
    least: int
    most: float
    discovery_script: str | None
    slots_per_host: int
    timeout: float
    reset_limit: int | None
    cooldown: tuple[float, float] | None


class Plan(NamedTuple):
    command: list[str]
    size: int
    hosts: list[Host]
    environment: dict[str, str]  # ours, with the variables that flags stand for
    ssh_options: list[str]
    start_timeout: float
    mpi_options: list[str]
    horovodrun_options: list[str]
    log_folder: str | None
    timestamps: bool
    verbose: bool
    elasticity: Elasticity | None

    @property
    def engine(self) -> str:
        return self.environment[settings.ENGINE]
