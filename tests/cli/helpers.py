import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "tfthroughput"]


def tfthroughput(*args, cwd=None, stdin="", **variables):
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        input=stdin,
        capture_output=True,
        text=True,
    )
