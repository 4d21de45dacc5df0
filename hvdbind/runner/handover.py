"""Horovod's ranks meet through Horovod's own launcher."""

from __future__ import annotations

import shutil
import sysconfig
from collections.abc import Mapping, Sequence

from hvdbind.contract import settings


def horovodrun(
    command: Sequence[str], size: int, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """A command and its environment. The ranks keep the alias, which would break horovodrun."""
    beside_us = shutil.which("horovodrun", path=sysconfig.get_path("scripts"))
    if not (program := beside_us or shutil.which("horovodrun")):
        raise FileNotFoundError(
            "The horovod engine needs horovodrun, which is not installed. "
            "Install Horovod, or leave the engine at auto."
        )
    restore = ["env", f"PYTHONPATH={environment.get('PYTHONPATH', '')}"]
    return [program, "-np", str(size), *restore, *command], settings.with_alias(environment, False)
