"""Has the programs of the tests forked from servers, which import each framework only once."""

import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent
TORCH = ("torch", "torch._dynamo")  # every optimizer imports the second
# What is worth loading for each framework of the tests.
MODULES = {
    "torch": TORCH,
    "sharding": TORCH,
    "cuda": TORCH,
    "clients": TORCH,
    "tensorflow": ("tensorflow",),
    "keras": ("keras",),
    "gloo": ("torch",),
}
READ_BY_IMPORTS = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS", "CUDA_VISIBLE_DEVICES")
WITHOUT_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # Keras imports pyarrow if it is there
}


class ForkServers(ExitStack):
    """Starts each server when a program first needs it."""

    def __init__(self):
        super().__init__()
        self._pythons = {}

    def python(self, framework, variables):
        """The path of a `python` for programs with those variables."""
        modules = MODULES[framework]
        if modules == ("keras",) and variables.get("TF_USE_LEGACY_KERAS"):
            modules = ("tensorflow", "tf_keras")
        key = modules, *map(variables.get, READ_BY_IMPORTS)
        if key not in self._pythons:
            self._pythons[key] = self._start(modules, variables)
        return self._pythons[key]

    def _start(self, modules, variables):
        folder = Path(self.enter_context(TemporaryDirectory()))  # which only this user may enter
        server = subprocess.Popen(
            [sys.executable, "-m", "harness.fork_server", folder / "door", *modules],
            cwd=folder,
            env={**variables, **WITHOUT_THREADS},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(server)
        said = []
        while said[-1:] != ["ready\n"]:
            said.append(server.stdout.readline())
            assert said[-1], f"The fork server did not start:\n{''.join(said)}"
        client = [sys.executable, "-IS", HERE / "fork_client.py", folder / "door", sys.executable]
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, client))} "$@"\n')
        python.chmod(0o700)
        return str(python)


SERVERS = ForkServers()


def preloaded(framework, engine):
    """The key of MODULES for that framework's ranks. NumPy's import torch if they need Gloo."""
    return "gloo" if (framework, engine) == ("numpy", "gloo") else framework.partition("-")[0]


def forked(command, framework, variables):
    """The command, with a forking Python wherever a program's Python is meant.

    hvdrun keeps the real one, as it imports no framework. FORKING_PYTHON is added to the variables,
    for a program that starts another.
    """
    is_on_a_card = framework == "cuda" and variables.get("REHEARSAL") != "1"
    if framework not in MODULES or is_on_a_card:  # where no fork has been tried
        return command
    words = list(map(str, command))
    for index, word in enumerate(words):
        if word in (sys.executable, "python") and "hvdbind.runner" not in words[index:][:3]:
            words[index] = variables["FORKING_PYTHON"] = SERVERS.python(framework, variables)
    return words
