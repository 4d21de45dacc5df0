"""Horovod's ranks meet through Horovod's own launcher."""

from __future__ import annotations

import shutil
import sysconfig
from collections.abc import Sequence


def horovodrun(command: Sequence[str], size: int) -> list[str]:
    beside_us = shutil.which("horovodrun", path=sysconfig.get_path("scripts"))
    if not (program := beside_us or shutil.which("horovodrun")):
        raise FileNotFoundError(
            "The horovod engine needs horovodrun, which is not installed. "
            "Install Horovod, or leave the engine at auto."
        )
    return [program, "-np", str(size), *command]
