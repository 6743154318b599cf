"""How a worker imports: it spares the script's files, and acts on a module once that is loaded."""

import builtins
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from tfthroughput._util.log import tolerating

Hook = Callable[[ModuleType], object]
_waiting: dict[str, list[Hook]] = {}


def when_imported(name: str, hook: Hook) -> None:
    """Calls `hook` with a module, now or after its import. A waiting hook is not added twice."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    elif name not in _waiting:
        _waiting[name] = [hook]
        wrapt.register_post_import_hook(lambda found: _call_all(name, found), name)
    elif hook not in _waiting[name]:
        _waiting[name].append(hook)


def _call_all(name: str, module: ModuleType) -> None:
    for hook in _waiting.pop(name, ()):
        hook(module)


@contextlib.contextmanager
def _sparing_files() -> Iterator[None]:
    """Drops what is written to a file that exists and is opened with `"w"`.

    The training process has written the same, and maybe more since. A file that stays open, as a
    log does, is appended to from then on.
    """
    originals, spared = (builtins.open, io.open), list[tuple[str, Any]]()
    plain = io.open  # A worker's own `open` calls `io.open`, which is about to be `sparing`.

    def sparing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_emptied = "w" in mode and "+" not in mode and not isinstance(file, int)
        if builtins.open is not sparing or not (is_emptied and os.path.isfile(file)):
            return plain(file, mode, *args, **kwargs)
        spared.append((os.path.abspath(file), plain(os.devnull, mode, *args, **kwargs)))
        return spared[-1][1]

    builtins.open = io.open = sparing
    try:
        yield
    finally:
        builtins.open, io.open = originals
        for path, file in (entry for entry in spared if not entry[1].closed):
            with tolerating("open a log", OSError), open(path, "ab") as real:
                file.flush()
                os.dup2(real.fileno(), file.fileno())


def import_again(names: Iterable[str]) -> None:
    """Imports modules that the training process has. A failure shows when one is used."""
    for name in (name for name in names if name not in sys.modules):
        with tolerating(f"import {name}", Exception, SystemExit), _sparing_files():
            importlib.import_module(name)
