"""Spark's tasks. Each calls the driver, and hands that connection to an agent."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyspark

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import this_host
from hvdbind.control import links
from hvdbind.runner.backend import agent_command
from hvdbind.runner.environment import Landing

OWN_GPUS = "HVDBIND_TASK_GPUS"


class Greeting(NamedTuple):
    """What a task tells the driver of itself."""

    partition: int
    landing: Landing
    cpus: int
    python: str
    cwd: str


def get_available_devices() -> list[str]:
    """Returns the GPUs that Spark gave this rank's task, as indices among those that it sees."""
    return settings.environment().get(OWN_GPUS, "").split()


def serve(endpoint: str, secret: str, aliased: bool, _: Iterable[Any]) -> list[Any]:
    """Returns when the driver has dismissed the agent, or is gone."""
    task = pyspark.BarrierTaskContext.get()
    gpus = list(task.resources()["gpu"].addresses) if "gpu" in task.resources() else []
    landing = Landing(this_host(), socket.gethostname(), gpus)
    cpus = task.cpus() if hasattr(task, "cpus") else 1
    greeting = json.dumps(Greeting(task.partitionId(), landing, cpus, sys.executable, os.getcwd()))
    # The task's path has the files that the application has sent with its code.
    variables = {**settings.environment(), "PYTHONPATH": os.pathsep.join(sys.path)}
    with links.connect(endpoint, secret, links.HANDSHAKE_SECONDS) as driver:
        driver.settimeout(None)
        links.keep_alive(driver, settings.link_seconds())
        links.send_frame(driver, greeting.encode())
        ends = dict.fromkeys(["stdin", "stdout", "stderr"], driver.fileno())
        variables = settings.with_alias(variables, aliased)
        # In a session of its own, so that it can still end the rank if Spark kills this process.
        agent = subprocess.Popen(agent_command(), env=variables, start_new_session=True, **ends)  # type: ignore[call-overload]
    agent.wait()
    return []
