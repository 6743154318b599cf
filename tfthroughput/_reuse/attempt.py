"""The start of one execution of a site: the look-up of its result."""

import time
from typing import Any, NamedTuple

from tfthroughput._reuse import effects
from tfthroughput._reuse.keys import Scope
from tfthroughput._reuse.recording import Recording
from tfthroughput._reuse.site import Site
from tfthroughput._reuse.step_keys import Context, StepKeys
from tfthroughput._reuse.store import Entry
from tfthroughput._reuse.values import decode
from tfthroughput._util import files, strictness


class Hit(NamedTuple):
    """The step up to which work is skipped, that step's value, and the variables to assign."""

    cut: int
    value: Any
    variables: dict[str, Any]


def _just_opened(site: Site, scope: Scope) -> dict[str, files.Opened]:
    """Returns what stands in the keys for the unread files that only these steps can reach."""
    steps = site.chain.steps[site.first :]
    names = steps[0].opened.difference(*(gap.names for step in steps[1:] for gap in step.gaps))
    found = ((name, files.just_opened(scope.variables.get(name))) for name in names)
    return {name: opened for name, opened in found if opened}


def look_up(context: Context, site: Site, scope: Scope) -> Hit | Recording | None:
    """Returns None if the steps are to run unobserved."""
    if site.sits_out() or strictness.is_recorded():
        return None
    start = time.thread_time()
    opened = _just_opened(site, scope)
    scope.variables.update(opened)
    keys = StepKeys(context, site, scope, site.end)
    found = context.store.find(list(keys.at.values())) if keys.at else {}
    site.note_try(bool(found))
    if site.first + len(keys.at) < site.end:
        site.note_failure(site.first + len(keys.at))
    seen = [step for step, key in keys.at.items() if key in found]
    for cut in reversed(seen):
        entry = found[keys.at[cut]]
        if entry and files.are_unchanged(entry.files):
            if site.wants_check():
                return Recording(keys, opened, start, cut, expected=entry)
            return _hit(site, cut, entry, start)
    if not keys.at:
        return None
    return Recording(keys, opened, start, max(seen, default=None))


def _hit(site: Site, cut: int, entry: Entry, start_cpu_s: float) -> Hit:
    hit, counts = Hit(cut, *decode(entry.value)), site.counter.counts
    if not counts.lines:
        site.describe(cut, entry.seconds, len(entry.value))
    counts.hits += 1
    counts.saved_s += entry.seconds
    site.counter.publish()
    site.note_hit(cost_s := time.thread_time() - start_cpu_s, entry.seconds)
    if outer := effects.current.trace:
        for path, stamp in entry.files:
            effects.note_file(path, stamp)
        outer.seconds += entry.seconds
        outer.note_inner(entry.seconds, len(entry.value), cost_s)
    return hit
