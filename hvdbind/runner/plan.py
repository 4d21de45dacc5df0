"""What a user asks of a launcher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, NamedTuple

from hvdbind.bootstrap import settings
from hvdbind.runner.hosts import Host


class Elasticity(NamedTuple):
    least: int
    most: float
    discovery: str | Callable[[], Mapping[str, int]] | None  # a script, or a function
    slots_per_host: int
    timeout: float
    reset_limit: int | None
    cooldown: tuple[float, float] | None


class Plan(NamedTuple):
    command: list[str]
    assignments: dict[str, str]  # the NAME=value words that stood before the command
    size: int
    hosts: list[Host]
    environment: dict[str, str]  # ours, with the variables that flags stand for
    ssh_options: list[str]
    start_timeout: float
    grace_period: float
    mpi_options: list[str]
    horovodrun_options: list[str]
    log_folder: str | None
    timestamps: bool
    verbose: bool
    elasticity: Elasticity | None
    handover: str | None = None  # "mpi" or "horovod", if that library's launcher starts the ranks
    for_torch: bool = False  # whether the ranks get torchrun's variables
    output: tuple[int, int] = (1, 2)  # the descriptors for the ranks' stdout and stderr

    @property
    def engine(self) -> str:
        return self.environment[settings.ENGINE]

    @property
    def rank_environment(self) -> dict[str, str]:
        return {**self.environment, **self.assignments}
