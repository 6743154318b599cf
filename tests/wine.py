"""Runs tests on a Windows Python under Wine, in a virtual environment, as most users have it.

    python -m tests.wine              the converter's and the monitor's tests
    python -m tests.wine ARGUMENTS    `python ARGUMENTS` there, such as -m pytest tests/cli

It needs `wine` (Debian: `apt-get install wine wine64`) and `micromamba`. The environment takes
2 GB, in the folder that TFTHROUGHPUT_WINE names or else in the user's cache. It stays out of the
checkout, because a Wine prefix holds a link to the root of the file system.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.matrix import ROOT, TEST_PACKAGES, UV, requirements

HOME = Path(os.environ.get("TFTHROUGHPUT_WINE", "~/.cache/tfthroughput-wine")).expanduser()
BASE, VENV = HOME.absolute() / "base", HOME.absolute() / "venv"
PYTHON = "3.11"
# A worker that imports Keras takes about 20 s to start there, and one timeout ends the whole run.
TESTS = ["-m", "pytest", "-q", "--timeout=1800", "tests/converter", "tests/monitor"]


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def wine(*command):
    """Runs a Windows program and returns its exit code. Its streams must be pipes to work."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | {
        "WINEPREFIX": str(HOME.absolute() / "prefix"),
        "WINEDEBUG": "-all",
        # No .NET and no browser engine to download, and Microsoft's C runtime, which NumPy needs.
        # Without the mount manager, which each `stat` would ask, a worker starts in half the time.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b;mountmgr.sys=",
        "WINEPATH": f"{on_drive(BASE)};{on_drive(BASE / 'Library' / 'bin')}",
        "PYTHONUNBUFFERED": "1",
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # Debian's Wine has no preloader, so a heap at a random address can take a page that it needs.
    command = ("setarch", "--addr-no-randomize", "wine", *command)
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return process.returncode


def create():
    HOME.mkdir(parents=True, exist_ok=True)
    conda = ["micromamba", "create", "--quiet", "--yes", "--platform=win-64", "-c", "conda-forge"]
    subprocess.run([*conda, "--prefix", BASE, f"python={PYTHON}"], check=True)
    shutil.rmtree(BASE / "lib", ignore_errors=True)  # To Windows it would be the same as `Lib`.
    for command in (
        ["winecfg", "-v", "win10"],
        [BASE / "python.exe", "-m", "venv", "--without-pip", on_drive(VENV)],
    ):
        if wine(*command):
            sys.exit(f"Wine could not run {command[0]}.")


def install():
    packages = VENV / "Lib" / "site-packages"
    target = ["--python-platform=windows", f"--python-version={PYTHON}", "--target", packages]
    wanted = ["--only-binary=:all:", *requirements(), *TEST_PACKAGES, "opencv-python-headless"]
    subprocess.run([*UV, "pip", "install", *target, *wanted], check=True)
    (packages / "tfthroughput.pth").write_text(on_drive(ROOT))


def main(arguments):
    if missing := [tool for tool in ("wine", "micromamba") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    if not (VENV / "pyvenv.cfg").exists():
        create()
    install()
    arguments = arguments or TESTS
    if "pytest" in arguments:
        # Each system call goes through Wine's server, which answers far sooner on the same core.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    return wine(VENV / "Scripts" / "python.exe", *arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
