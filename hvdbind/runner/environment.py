"""The variables that a rank starts with."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hvdbind.contract import launch

THREAD_LIMITS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")

# An outer launcher's, which would make it look like the innermost, or tie us to its job.
_OUTER = (
    "TORCHELASTIC_RUN_ID",
    "HOROVOD_ELASTIC",
    *(launch.JOB, launch.JOB_FOLDER, launch.HUB, launch.WORKER, launch.GENERATION),
)
_OF_THIS_HOST = re.compile(
    r"SSH_.*|XDG_(RUNTIME|SESSION)_.*|HOSTNAME|DISPLAY|BASH_FUNC_.*|OLDPWD|_"
)


def inherited(base: Mapping[str, str]) -> dict[str, str]:
    return {"PYTHONUNBUFFERED": "1", **{k: v for k, v in base.items() if k not in _OUTER}}


def for_other_hosts(base: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in inherited(base).items() if not _OF_THIS_HOST.fullmatch(k)}


def thread_limits(base: Mapping[str, str], cores: int, ranks: int) -> dict[str, str]:
    """Divides a host's cores among its ranks, unless the user has."""
    if ranks == 1 or THREAD_LIMITS[0] in base:
        return {}
    return {name: base.get(name, str(max(1, cores // ranks))) for name in THREAD_LIMITS}
