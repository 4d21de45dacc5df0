"""hvdrun and `hvdbind.run`: starting ranks, relaying their output and cleaning up after them."""
