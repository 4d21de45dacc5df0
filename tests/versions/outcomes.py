"""What a rank reports once its checks have passed."""

from typing import NamedTuple

IN_GRAPH = "compiled in the graph"
IN_CALLBACK = "compiled as a callback"
BREAKS_GRAPH = "graph break"
TURNED_OFF = "jit_compile turned off"
REFUSED = "refused"


class Outcome(NamedTuple):
    versions: str
    compiled: str
    message: str = ""  # what the user is told when a collective is not compiled
