"""torchrun's variables, with which a script that was written for it forms one job under hvdrun."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import LOOPBACK, is_loopback_name
from hvdbind.bootstrap.launch import OUR_RUN, RUN_ID
from hvdbind.contract.engine import Topology

ADDRESS, PORT = "MASTER_ADDR", "MASTER_PORT"

_FIELD_OF = {
    "RANK": "rank",
    "WORLD_SIZE": "size",
    "ROLE_RANK": "rank",
    "ROLE_WORLD_SIZE": "size",
    "LOCAL_RANK": "local_rank",
    "LOCAL_WORLD_SIZE": "local_size",
    "GROUP_RANK": "node_rank",
    "GROUP_WORLD_SIZE": "node_count",
    "NODE_RANK": "node_rank",  # which Lightning reads, though torchrun does not set it
}
_CONSTANT = {
    "ROLE_NAME": "default",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCHELASTIC_ERROR_FILE": "",  # none, so torch's `record` prints the error
    "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 opens the store, if the program asks for one
}

OF_ONE_LAUNCH = (RUN_ID, ADDRESS, PORT, *_FIELD_OF, *_CONSTANT)


def of_rank(place: Topology) -> dict[str, str]:
    numbers = {name: getattr(place, field) for name, field in _FIELD_OF.items()}
    return {name: str(number) for name, number in numbers.items() if number is not None}


def of_job(environment: Mapping[str, str], port: int) -> dict[str, str]:
    """All that its ranks have in common, but for the address. `environment` is the launcher's."""
    interfaces = settings.interfaces(environment)
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if len(interfaces) == 1:  # ours are alternatives, while Gloo needs all of its own
        defaults["GLOO_SOCKET_IFNAME"] = interfaces[0]
    return {
        **_CONSTANT,
        **{name: environment.get(name) or value for name, value in defaults.items()},
        RUN_ID: OUR_RUN + os.urandom(8).hex(),
        PORT: _users_own(environment, PORT) or str(port),
    }


def address(environment: Mapping[str, str], outward: str, one_host: bool) -> str:
    """That of the store. `outward` is the one at which other hosts reach rank 0's."""
    own = _users_own(environment, ADDRESS)
    if one_host:
        return own or LOOPBACK
    return own if own and not is_loopback_name(own) else outward


def _users_own(environment: Mapping[str, str], name: str) -> str:
    """Beside a rank's place it belongs to an outer launch, whose store our ranks must not join."""
    is_outer = RUN_ID in environment or ("RANK" in environment and "WORLD_SIZE" in environment)
    return "" if is_outer else environment.get(name, "").strip()
