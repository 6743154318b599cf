"""Keeps one whole epoch of the source, in memory or in a folder, and serves later ones from it.

Before each epoch, the files that it was made from are looked at. If one has changed, the source
runs again, as plain code would read the new data, and fills the cache anew.
"""

import contextlib
import io
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfthroughput._core.elements import Block
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._data.cache_file import Damaged, Stored, Writer
from tfthroughput._data.cache_key import cache_keys
from tfthroughput._data.cache_values import Definitions
from tfthroughput._data.options import Options
from tfthroughput._data.source_files import SourceFiles, States
from tfthroughput._data.source_runner import SourceRunner
from tfthroughput._data.source_stage import SourceStage
from tfthroughput._data.source_values import SourceValues
from tfthroughput._exec.errors import WorkerError
from tfthroughput._speculate.messages import End
from tfthroughput._state.source import Source
from tfthroughput._util import leftovers
from tfthroughput._util.files import Stamp, stamp_from
from tfthroughput._util.log import logger, tolerating
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

_ABANDONED_S = 7 * 24 * 3600
_NOT_ABOUT_FILES = (ImportError, NameError, pickle.PickleError, WorkerError)


def _remove_leftovers(folder: Path) -> None:
    """Removes what killed runs left half written. Another host's run may be alive."""
    for path in folder.glob("*.partial"):
        with tolerating("remove an unfinished cache", OSError):
            if leftovers.is_orphan(path) or time.time() - path.stat().st_mtime > _ABANDONED_S:
                path.unlink()


class Cache:
    """The cache of one loader. Call `follow` before any other method.

    Attributes:
        path: Its file; None if it is in memory.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.path: Path | None = None
        self._paths: list[Path] = []
        self._definitions = Definitions(None)
        self._stored: Stored | None = None
        self._stamp: Stamp = ()
        self._is_refused = self._serves_format_1 = False
        self._fills_in_a_row = self._fills = 0
        if isinstance(folder := options.cache, Path):
            # Fixed for the loader's life, so that a reshuffle does not make the cache stale.
            self._paths = [folder / f"{key}.cache" for key in cache_keys(source, options)]
            self.path, values = self._paths[0], SourceValues(source)
            self._definitions = Definitions(values.definitions(), values.libraries)
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ValueError(
                    f"`cache` must be a folder that can be made: {error}. Choose another path."
                ) from None

    def follow(self, runner: SourceRunner) -> None:
        """Has the files noted that the source uses, wherever `runner` runs it."""
        pools, self._runner = runner.pools, runner
        self.files = SourceFiles(
            runner.source,
            [pools.workers, pools.leaders, pools.threads],
            lambda: runner.is_in_process,
            self.path.parent if self.path else None,
        )

    def _whole(self) -> Stored | None:
        """Returns the stored epoch, fresh or not. A file that has changed is checked again."""
        if self.path:
            try:
                if (stamp := stamp_from(self.path.stat())) != self._stamp:
                    with open(self.path, "rb") as file:
                        self._stored, self._stamp = Stored(file, self._definitions), stamp
            except (OSError, Damaged) as error:
                logger.info("No cache to use: %s", str(error))
                self.forget()
        return self._stored

    def find(self) -> Stored | None:
        """Returns the stored epoch, if it is whole and the source would give the same."""
        stored, runner = self._whole(), self._runner
        if stored is None or stored.version == 1:
            return stored if self._serves_format_1 else None
        if (path := self.files.change_in(stored.facts["files"])) is None:
            self._fills_in_a_row = 0
            return stored
        source = runner.source
        if self._fills and runner.is_in_process and source.may_rewind and not source.keeps_state:
            runner.notify_once(
                f"{path} has changed, but the source has been used up, so the cache goes on with "
                "the old data. Pass a generator function, or `lambda: my_generator(...)`."
            )
            return stored
        logger.info("The cache is stale: %s has changed", path)
        if self._fills_in_a_row == 2:
            runner.notify_once(
                f"The cache is built again for each epoch, because {path} keeps changing. If that "
                "is not data, keep it apart from the source's files and folders."
            )
        return None

    def fall_back(self) -> Stored | None:
        """Returns a cache of format 1, and serves it from now on. Call it if the source fails.

        It does not say which files it was made from, so it is trusted only when they are gone.
        """
        own = self.path
        for path in self._paths:
            self.path = path
            if stored := self._whole():
                self._serves_format_1 = stored.version == 1
                break
        self.path = self.path if self._serves_format_1 else own
        return self._stored if self._serves_format_1 else None

    def forget(self) -> None:
        self._stored, self._stamp = None, ()

    def discard(self) -> None:
        """Has the cache filled again."""
        self.forget()
        if self.path:
            self.path.unlink(missing_ok=True)

    def blocks(self, stored: Stored, order: np.ndarray) -> Iterator[Block]:
        """Raises `Damaged` or `OSError`."""
        with open(self.path, "rb") if self.path else contextlib.nullcontext() as file:
            yield from stored.blocks(file, order)

    def filling(self, upstream: Stage, held: States, facts: Callable[[], dict[str, Any]]) -> Blocks:
        """Passes blocks on, and keeps them if the epoch reaches its end with any."""
        with contextlib.ExitStack() as cleanup, self.files.following(held) as files:
            writer = None
            with self._refusing(cleanup):
                writer = None if self._is_refused else self._writer(cleanup)
            for block in upstream:
                if block and writer and not self._is_refused:
                    with self._refusing(cleanup):
                        block = writer.add(block)
                yield block
            if writer and not self._is_refused and (known := facts())["total"]:
                with self._refusing(cleanup):
                    writer.finish({**known, "files": files()})
                    self._publish(writer.file)

    @contextlib.contextmanager
    def _refusing(self, cleanup: contextlib.ExitStack) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_refused = True
            cleanup.close()
            notify(
                f"The cache was given up, and the source will run in every epoch: {error}. "
                "Cache a finite source, in a folder with room for it."
            )

    def _writer(self, cleanup: contextlib.ExitStack) -> Writer:
        if self.path is None:
            return Writer(io.BytesIO(), free_memory_bytes() // 3, self._definitions)
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(folder)
        descriptor, path = tempfile.mkstemp(".partial", leftovers.own_prefix(), folder)
        os.close(descriptor)
        # Closing flushes, which fails on a full disk, and the folder may have gone.
        cleanup.callback(_tolerated, "remove an unfinished cache", lambda: os.remove(path))
        file = open(path, "wb")  # noqa: SIM115
        cleanup.callback(_tolerated, "close an unfinished cache", file.close)
        return Writer(file, int(0.9 * shutil.disk_usage(folder).free), self._definitions)

    def _publish(self, file: IO[bytes]) -> None:
        self._fills, self._fills_in_a_row = self._fills + 1, self._fills_in_a_row + 1
        if self.path is None:
            self._stored = Stored(file, self._definitions)
        else:
            file.close()
            os.chmod(file.name, self.path.parent.stat().st_mode & 0o666)
            os.replace(file.name, self.path)


def _tolerated(action: str, step: Callable[[], None]) -> None:
    with tolerating(action, OSError):
        step()


class FillStage(Stage):
    """The source's elements, on their way into the cache. `facts` is asked when they have ended."""

    def __init__(
        self, upstream: SourceStage, cache: Cache, facts: Callable[[], dict[str, Any]]
    ) -> None:
        super().__init__(upstream)
        self._cache, self._facts, self._status = cache, facts, upstream.status
        self._held = cache.files.held()

    def _restart_point(self, position: int) -> tuple[int, int]:
        return 0, 0  # Part of an epoch is never the cache.

    def _blocks(self) -> Blocks:
        try:
            yield from self._cache.filling(self.upstream, self._held, self._facts)
            stored = None if self.position else self._cache.fall_back()
        except Exception as error:
            may_be_gone = not (self.upstream.position or isinstance(error, _NOT_ABOUT_FILES))
            if not (stored := self._cache.fall_back() if may_be_gone else None):
                raise
        if stored:
            self._status.end = End(stored.facts["total"])
            yield from self._cache.blocks(stored, np.arange(stored.count))


class ReplayStage(Stage):
    """The cached elements at the positions in `order`.

    Args:
        refill: Makes the stage that fills the cache again, if it is damaged in mid-epoch.
    """

    def __init__(
        self, cache: Cache, stored: Stored, order: np.ndarray, refill: Callable[[], Stage]
    ) -> None:
        super().__init__()
        self._cache, self._stored, self._order, self._refill = cache, stored, order, refill

    def _blocks(self) -> Blocks:
        try:
            yield from self._cache.blocks(self._stored, self._order[self.position :])
            return
        except (Damaged, OSError) as error:
            notify(f"The cache was damaged while it was read ({error}), and is being built again.")
        self._cache.forget()
        with contextlib.closing(self._refill()) as filling:
            yield from (None for _ in filling)
        rebuilt = self._cache.find()
        if rebuilt is None or rebuilt.facts.get("content") != self._stored.facts.get("content"):
            raise RuntimeError(
                f"The cache {self._cache.path} was damaged in mid-epoch, and the source does not "
                "give the same elements again, so this epoch cannot be finished without repeating "
                "or losing some. Start the epoch again."
            )
        yield from self._cache.blocks(rebuilt, self._order[self.position :])
