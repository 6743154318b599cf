"""Turns a missing package into an error that gives the command to install it.

The package can be installed without its requirements, beside a framework that must not change.
"""

import contextlib
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec

# What to install, by the module that it provides.
_DISTRIBUTIONS = {
    **{name: name for name in ("tensorflow", "keras", "tensorboard", "numpy", "cloudpickle")},
    **{name: name for name in ("psutil", "threadpoolctl", "wrapt", "xxhash")},
    "PIL": "pillow",
    "google_crc32c": "google-crc32c",
    "pynvml": "nvidia-ml-py",
}


class MissingPackage(ModuleNotFoundError):
    """A requirement is not installed. The message is written for the user."""


def install_command(*distributions: str) -> str:
    """The shell command that adds these to this very environment. uv's have no pip."""
    words = [sys.executable, "-m", "pip", "install", *distributions]
    if find_spec("pip") is None:
        words = ["uv", "pip", "install", *distributions, "--python", sys.executable]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@contextlib.contextmanager
def needed_by(feature: str) -> Iterator[None]:
    """Raises `MissingPackage` if the block fails to import one of this package's requirements."""
    try:
        yield
    except MissingPackage:
        raise
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        # A package that imports and lacks a part is broken, and its own error says more.
        if module not in _DISTRIBUTIONS or sys.modules.get(module):
            raise
        distribution = _DISTRIBUTIONS[module]
        message = f"{feature} needs {distribution}, which is not installed. "
        if distribution == "tensorflow" and (find_spec("jax") or find_spec("torch")):
            message += (
                "On JAX or PyTorch, use `tfthroughput.Loader`, and set KERAS_BACKEND before Keras "
                "is imported. Otherwise run"
            )
        else:
            message += "Run"
        raise MissingPackage(
            f"{message}: {install_command(distribution)}", name=error.name
        ) from None
