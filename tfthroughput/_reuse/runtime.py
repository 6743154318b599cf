"""What instrumented code calls, under the builtin name `_tft_reuse`; `emit` shows how."""

import builtins
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from tfthroughput._reuse import effects, purity
from tfthroughput._reuse.attempt import Hit, look_up
from tfthroughput._reuse.counters import Counter
from tfthroughput._reuse.effects import current
from tfthroughput._reuse.instrument import library_loop
from tfthroughput._reuse.keys import Scope, closure_of, is_users, mark_of
from tfthroughput._reuse.program import BUILTIN, Chain, Program
from tfthroughput._reuse.recording import Recording
from tfthroughput._reuse.site import Allowance, Site
from tfthroughput._reuse.step_keys import Context
from tfthroughput._reuse.store import DAMAGE_SUFFIX, Store
from tfthroughput._reuse.transforms import Transforms
from tfthroughput._rewrite.text import CodeKey, patched
from tfthroughput._util import strictness
from tfthroughput._util.files import WritableMaps
from tfthroughput._util.log import logger, tolerating


@dataclass(frozen=True)
class Settings:
    """All that a child process needs.

    Attributes:
        folder: Where this run's counters go. Its name identifies the run.
        salt: A digest of the versions and settings that results may depend on.
        patches: The instrumented code.
        rebuilds: How often this run has made the store anew.
        pid: The training process's.
    """

    store: Path
    folder: Path
    budget_bytes: int
    salt: bytes
    program: Program
    patches: Mapping[CodeKey, CodeType]
    rebuilds: int
    pid: int = field(default_factory=os.getpid)

    def install(self, draws: Callable[[], object]) -> None:
        """Readies this process for the job, before any of the job's code runs.

        Args:
            draws: Returns a value that changes whenever a shared random generator is used.
        """
        runtime = getattr(builtins, BUILTIN, None)
        if runtime is None or (runtime.folder, runtime.rebuilds) != (self.folder, self.rebuilds):
            if runtime:
                runtime.close()
            runtime = Runtime(self, draws)
            setattr(builtins, BUILTIN, runtime)
        runtime.context.program, runtime.context.salt = self.program, self.salt
        runtime.context.own_settings = dict
        strictness.begin()
        current.trace = None
        effects.listen()
        for loop in filter(None, map(library_loop, self.program.libraries)):
            loop.__code__ = patched(loop.__code__, self.patches)

    def depend_on(self, changed: list[Any], own: Callable[[], Mapping[str, str]]) -> None:
        """Keeps apart the results that are made under other settings.

        Args:
            changed: Those that the script has changed.
            own: Returns those that the source may change.
        """
        context = getattr(builtins, BUILTIN).context
        context.own_settings = own
        if changed:
            context.salt = self.salt + repr(changed).encode()


class Run:
    """One execution of a chain."""

    __slots__ = ("_cut", "_recording", "_runtime", "_sites", "_steps", "value", "variables")

    def __init__(self, runtime: "Runtime", chain: Chain, sites: dict[int, Site]) -> None:
        self._runtime, self._steps, self._sites = runtime, chain.steps, sites
        self._recording: Recording | None = None
        self._cut = -1

    def __reduce__(self) -> tuple[Any, ...]:
        """To the state guards, which may meet one in a paused generator, all runs are alike."""
        return int, ()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        if self._recording:
            self._recording.leave()
            self._runtime.count_recordings(-1)

    def enters(self, step: int, element: FunctionType | None = None) -> bool:
        """Whether the statement that begins with this step runs."""
        if step > self._cut:
            site = None if self._recording else self._sites.get(step)
            if site and site.end > step and not (current.trace and current.trace.mutes):
                if element:
                    scope = Scope(closure_of(element), element.__globals__)
                else:
                    frame = sys._getframe(1)
                    scope = Scope(dict(frame.f_locals), frame.f_globals)
                self._begin(site, scope)
            if self._recording:
                self._recording.resume()
            if step > self._cut:
                return True
        return not any(later.ends_statement for later in self._steps[step : self._cut + 1])

    def _begin(self, site: Site, scope: Scope) -> None:
        try:
            outcome = look_up(self._runtime.context, site, scope)
        except Exception as error:
            self._runtime.fail(site, error)
            return
        if isinstance(outcome, Hit):
            self._cut, self.value, self.variables = outcome
        elif outcome:
            self._recording = outcome
            self._runtime.count_recordings(1)

    def skips(self, step: int) -> bool:
        """Whether `value` stands in for the expression that is this step."""
        return step == self._cut

    def done(self, step: int, value: Any = None) -> Any:
        if recording := self._recording:
            frame = sys._getframe(1)
            try:
                goes_on = recording.after(step, value, lambda: frame.f_locals)
            except Exception as error:
                recording.abandon()
                goes_on = False
                self._runtime.fail(recording.site, error)
            if not goes_on:
                self._recording = None
                self._runtime.count_recordings(-1)
        return value


class Runtime:
    """Reuse in one process. Its own failure only ever turns reuse off.

    Attributes:
        is_recording: Whether any thread is, so that calls may have to be reported.
        idle: The chains in which nothing is looked up any more; none while a thread is recording.
    """

    def __init__(self, settings: Settings, draws: Callable[[], object]) -> None:
        self.folder, self.rebuilds, self._store = settings.folder, settings.rebuilds, settings.store
        self._sites: dict[str, dict[int, Site]] = {}
        self._problems = Counter(settings.folder, "store")
        self._allowance = Allowance()
        self.transforms = Transforms(self.callee, effects.refuse, self._list_name)
        self._has_failed, self._given_up = False, set[str]()
        self._recordings, self._lock = 0, threading.Lock()
        self.count_recordings(0)
        mapped = WritableMaps(settings.pid)
        self.context = Context(settings.program, None, settings.salt, draws, mapped)  # type: ignore[arg-type]
        try:
            is_lasting = settings.store.parent != settings.folder
            run = settings.folder.name
            self.context.store = Store(settings.store, settings.budget_bytes, run, is_lasting)
        except sqlite3.Error as error:
            self.fail(None, error)

    def close(self) -> None:
        for sites in self._sites.values():
            for site in sites.values():
                site.counter.close()
        self._problems.close()
        if self.context.store:
            self.context.store.close()

    def _list_name(self, compose: Any) -> str | None:
        call = getattr(type(compose), "__call__", None)  # noqa: B004
        return self.context.program.lists.get(mark_of(call)) if is_users(call) else None

    def count_recordings(self, change: int) -> None:
        with self._lock:
            self._recordings += change
            self.is_recording = self._recordings > 0
            self.idle = set() if self.is_recording else self._given_up

    def fail(self, site: Site | None, error: Exception) -> None:
        logger.debug("Reuse has failed", exc_info=error)
        if site:
            site.turn_off()
        if isinstance(error, sqlite3.Error):
            self._has_failed = True
        if type(error) is sqlite3.DatabaseError:
            with tolerating("mark the store as damaged", OSError):
                Path(f"{self._store}{DAMAGE_SUFFIX}").touch()
        elif isinstance(error, sqlite3.Error):
            self._problems.counts.problem = str(error)
            self._problems.publish()

    def chain(self, name: str) -> Run:
        chain, sites = self.context.program.chains[name], self._sites.get(name)
        if sites is None:
            starts = [number for number, step in enumerate(chain.steps) if step.may_start]
            sites = {first: Site(chain, first, self.folder, self._allowance) for first in starts}
            self._sites[name] = sites
        is_on = self.context.program.is_usable and not self._has_failed
        if not (is_on and any(site.end > site.first for site in sites.values())):
            self._given_up.add(name)
        return Run(self, chain, sites if is_on else {})

    def evaluate(self, name: str, element: FunctionType) -> Any:
        """Evaluates a comprehension's element, which is a chain by itself."""
        with self.chain(name) as run:
            run.enters(0, element)
            return element(run)

    def callee(self, function: Any) -> Any:
        return effects.checked(function, self.context.program) if current.trace else function

    def imports(self, *modules: str) -> None:
        """Comes before each import statement. No key holds what an unknown module gives."""
        if current.trace and not all(map(purity.is_known_module, modules)):
            effects.refuse(("an import of", modules))

    def caught(self) -> None:
        """Starts each `except` clause. The error may not come again, so its outcome is not kept."""
        effects.refuse("an error that was caught")
