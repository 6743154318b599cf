"""Keeps the files and folders that an epoch was made from, and tells whether they have changed.

Most are seen as they are used (`_exec/reads.py`). Those that the source holds open are found among
its values. If it uses a library whose reads may go unseen, every path that its values and its code
name counts too, with all that is in a folder of such a name.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tfthroughput._data.source_values import SourceValues
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.reads import FOLDER, Read, Recorder, Use, Watch, state_now
from tfthroughput._state.process import WORKING_FOLDER
from tfthroughput._state.source import Source
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_user_file

States = dict[tuple[Use, str], Any]
_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.cache|tfthroughput-[-\w]+\.partial")
_FILE_NAME = re.compile(r"[^{}%*?]*\.[A-Za-z]\w{0,7}")
_SYSTEM = ("/etc/", "/usr/share/", "/usr/lib")


def _note_named(recorder: Recorder, texts: set[str]) -> None:
    """Notes the files and folders that these strings name, or are the start or the pattern of."""
    folders, suffixes = set(), {f".{text.rpartition('.')[2]}" for text in texts}
    for text in texts | {re.split(r"[\s,;]", text, maxsplit=1)[0] for text in texts}:
        start = re.split(r"[{%*?]", text, maxsplit=1)[0]
        if os.path.isdir(text):
            folders.add(text)
        elif os.path.isfile(text) or (
            _FILE_NAME.fullmatch(text) and os.path.isdir(os.path.dirname(text) or ".")
        ):
            recorder.note(Use.NAMED, text)
        elif os.path.isdir(os.path.dirname(start)):
            folders.add(os.path.dirname(start))
    for folder in folders:
        if folder.strip("./\\"):  # "/" and "." are in much code that names no folder.
            recorder.note_tree(Use.NAMED, folder)
    for name in os.listdir():
        if os.path.splitext(name)[1] in suffixes:
            recorder.note_if_file(name)
    with tolerating("list the open files", psutil.Error):
        for file in psutil.Process().open_files():
            if getattr(file, "mode", "") == "r":
                recorder.note(Use.NAMED, file.path)


class SourceFiles:
    """Follows the files of one loader's source.

    Args:
        pools: All that may run the source.
        is_in_process: Tells whether the source runs on a thread of this process.
        folder: The cache's own folder, if it has one.
    """

    def __init__(
        self,
        source: Source,
        pools: list[WorkerPool],
        is_in_process: Callable[[], bool],
        folder: Path | None,
    ) -> None:
        self._source, self._pools, self._is_in_process = source, pools, is_in_process
        self._folder = folder and os.path.realpath(folder)
        # A source may remember what it read in an earlier epoch, and not read it again.
        self._ever: States = {}
        self._epochs: dict[int, States] = {}
        for pool in pools:
            pool.watch, pool.on_reads = Watch.EVENTS, self._add

    def _add(self, reads: tuple[Read, ...]) -> None:
        states = self._states(reads)
        self._ever.update(states)
        for epoch in list(self._epochs.values()):
            for key, state in states.items():
                epoch.setdefault(key, state)

    @staticmethod
    def _states(reads: tuple[Read, ...]) -> States:
        """Keeps a relative path so: run from another folder, the source reads other files."""
        here = WORKING_FOLDER.get()
        return {
            (use, path if folder == here else os.path.join(folder, path)): state
            for use, folder, path, state in reads
        }

    def held(self) -> States:
        """Returns the files that the source holds or names, as they are before an epoch."""
        values, recorder = SourceValues(self._source), Recorder()
        for path in values.open_files():
            recorder.note_opened(path)
        for path in values.databases():
            recorder.note_database(path)
        if values.may_read_unseen(self._is_in_process()):
            with tolerating("look for the source's files", OSError):
                _note_named(recorder, values.texts())
        for pool in self._pools:
            pool.watch = Watch.CALLS if values.has_calls_to_watch() else Watch.EVENTS
        return self._states(recorder.take())

    @contextlib.contextmanager
    def following(self, held: States) -> Iterator[Callable[[], list[Any]]]:
        """Follows one epoch. Gives a function that returns its record, as JSON data."""
        states, began_ns = dict(held), time.time_ns()
        self._epochs[id(states)] = states
        try:
            yield lambda: self._record(states, began_ns)
        finally:
            del self._epochs[id(states)]

    def _record(self, own: States, began_ns: int) -> list[Any]:
        """Leaves out what the source wrote and did not read, and what it made and removed."""
        states, record = {**self._ever, **own}, []
        written = {os.path.abspath(path) for use, path in states if use is Use.WRITTEN}
        homes = set(map(os.path.dirname, written))
        for (use, path), state in states.items():
            whole = os.path.abspath(path)
            if use is Use.WRITTEN or (use is Use.NAMED and whole in written) or self._is_ours(path):
                continue
            is_new = use is not Use.LISTED and len(state) == 4 and state[-1] > began_ns
            if whole in written or (
                (is_new or (use, path) not in own) and not os.path.exists(path)
            ):
                state = state_now(use, path)
            elif use is Use.LISTED and state and whole in homes:
                made = {n for n in state_now(use, path) if os.path.join(whole, n) in written}
                kept = {n for n in state if os.path.join(whole, n) not in written}
                state = sorted(made | kept)
            record.append([use.name, path, list(state)])
        return record

    def _is_ours(self, path: str) -> bool:
        """Tells whether a path is a cache's file, a folder that leads only to it, or bytecode."""
        name = os.path.basename(path.rstrip("/\\"))
        if name == "__pycache__" or _CACHE_FILE.fullmatch(name):
            return True
        if not (self._folder and name in self._folder.split(os.sep)):
            return False
        is_on_the_way = (self._folder + os.sep).startswith(os.path.realpath(path) + os.sep)
        return is_on_the_way and all(
            self._is_ours(os.path.join(path, part)) for part in state_now(Use.LISTED, path)[1:]
        )

    def change_in(self, record: list[Any]) -> str | None:
        """Returns a path that has changed, if any has, unless the source's files are all gone."""
        lost: str | None = None
        remain: dict[bool, list[bool]] = {True: [], False: []}  # By whether they were surely read.
        has_lost_folder = False
        for name, path, before in record:
            use, before = Use[name], tuple(before)
            now = state_now(use, path)
            if now != before and use is Use.LISTED:
                names = set(now) ^ set(before)
                names = {n for n in names if n == "." or not self._is_ours(os.path.join(path, n))}
                if not names.issubset(before):
                    return path
                lost, has_lost_folder = path if names else lost, has_lost_folder or not now
            elif now != before:
                if now:
                    return path
                lost = path
            if use is not Use.LISTED and before and before != FOLDER:
                remain[use is Use.READ].append(bool(now) and path)
        if lost is None:
            return None
        files = [path for path in remain[True] if not path or _is_data(path)] or remain[False]
        return None if (not any(files) if files else has_lost_folder) else lost


def _is_data(path: Any) -> bool:
    """Tells whether a file is the user's data, and not code, or a library's settings or fonts."""
    return is_user_file(path) and not path.startswith(_SYSTEM) and not path.endswith(".py")
