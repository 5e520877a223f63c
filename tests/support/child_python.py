"""Running Python in another process, which imports what this one does."""

import os
import subprocess
import sys


def run_python(*arguments, timeout=None, **variables):
    """The finished process, which must succeed. `variables` go into its environment."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done
