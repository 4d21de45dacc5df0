"""Turns the alias on in a process that has this folder on its path, as an aliased one's child."""

import hvdbind

hvdbind.alias_horovod()  # which puts the real alias in this module's place
