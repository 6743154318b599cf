"""What the kinds of handle share."""

import os
from collections.abc import Callable
from typing import Any

import psutil


class NotReopenable(Exception):
    """Says what the handle is, and why no other process can have one like it."""


def open_path(handle: Any, suffixes: tuple[str, ...], is_same: Callable[[Any, str], bool]) -> str:
    """Returns the file of a handle that does not tell it, from among those that are open."""
    paths = {file.path for file in psutil.Process().open_files()}
    alike = [path for path in paths if path.lower().endswith(suffixes) and os.path.exists(path)]
    if len(found := [path for path in alike if is_same(handle, path)]) != 1:
        name = type(handle).__name__
        raise NotReopenable(f"a {name} whose file cannot be told from the others that are open")
    return found[0]
