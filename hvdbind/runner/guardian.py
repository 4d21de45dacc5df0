"""Cleans up after a launcher that was killed outright. Runs as a script, by itself.

The launcher writes each rank's process group to our input, and kills us when it has cleaned up.
So the input can only end if the launcher has died.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
