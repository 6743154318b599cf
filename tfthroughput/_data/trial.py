"""Settles how a source is run, by reading the start of its first epoch."""

import contextlib
import pickle
import time
from dataclasses import replace

from tfthroughput._data.bookmarks import Bookmark, Place
from tfthroughput._data.loans import borrow_iterators, is_split
from tfthroughput._data.options import Options
from tfthroughput._data.pipeline import Epoch, Pipeline
from tfthroughput._data.plan import Plan
from tfthroughput._data.reading import Reading
from tfthroughput._data.source_runner import SourceRunner
from tfthroughput._data.source_stage import SourceStage
from tfthroughput._data.used_generators import first_unused_epoch
from tfthroughput._exec.errors import WorkerError
from tfthroughput._exec.file_use import StartAgain
from tfthroughput._reuse.option import NEEDS_WORKERS, Request
from tfthroughput._speculate.start_check import StartCheck
from tfthroughput._state.source import Source
from tfthroughput._state.span import Span
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

FIRST_ELEMENTS = 4
_TRIAL_S, _LONGEST_TRIAL_S = 2.0, 30.0
# Errors that may come from being in another process, rather than from the source.
_FOREIGN = (ImportError, NameError, AttributeError, pickle.PickleError)
_IMPORT_IT = "Define it in a module that a new Python process can import."
_EMPTY_COPY = "a copy of it gave no data in another process"
_NO_DATA = (
    "The source gave no data. Check the files or the folder that it reads, and that it has not "
    "been used up already."
)
_NO_BATCH = (
    "The source has {} elements, too few for one batch of {}, so `drop_remainder=True` would "
    "leave nothing. Pass a smaller `batch_size`."
)
_WRAPPED_AGAIN = Plan("serial", "It goes on from where it stopped, in this process.")
_SPLIT = "it is a part of an iterator that draws random numbers, and the rest must follow from it"
_TAKE_STEPS = "Wrap the whole iterator, and take each part from the loader."


def first_epoch(pipeline: Pipeline, count: int, bookmark: Bookmark | None) -> Epoch:
    """Makes the plan, and returns the first epoch with `count` elements waiting in it."""
    pipeline.runner.mirrors = (bookmark and bookmark.mirrors) or pipeline.runner.mirrors
    if place := bookmark and bookmark.place_in_process():
        return _rest_in_process(pipeline, place, count)
    tried = None
    while tried is None:
        tried = _tried(pipeline, _planned(pipeline, bookmark), count)
    epoch = tried
    if is_split(bookmark) and epoch.source.capture and epoch.source.status.has_drawn:
        epoch.output.close()
        pipeline.runner.stay_in_process(_SPLIT, _TAKE_STEPS)
        return first_epoch(pipeline, count, bookmark)
    pipeline.runner.announce()
    if pipeline.cache and epoch.source.status.has_drawn:
        notify(
            "The source draws random numbers, and `cache` will repeat the first epoch's draws "
            "in every epoch. Move augmentation to `map_fn` and shuffling to `shuffle_buffer`, "
            "which run after the cache."
        )
    return epoch


def _planned(pipeline: Pipeline, bookmark: Bookmark | None) -> Epoch:
    """Makes the plan for the source as it is now, and returns its first epoch, unread."""
    runner, options = pipeline.runner, pipeline.options
    pipeline.files.begin()
    with runner.unchanged():
        runner.make_plan()
        borrow_iterators(runner, bookmark)
        number = 0 if options.is_seeded else first_unused_epoch(pipeline.random_generators)
        if number:
            runner.distrust_generators()
        reading = Reading(continues=False, shuffles=bool(options.shuffle))
        return pipeline.open(number, pipeline.span(number, reading))


def _rest_in_process(pipeline: Pipeline, place: Place, count: int) -> Epoch:
    """Returns the rest of an epoch that another loader has begun in this process."""
    assert place.run
    pipeline.runner.is_in_process, pipeline.runner.plan = True, _WRAPPED_AGAIN
    place.run.lead += place.position * place.batch_size
    epoch = pipeline.reopen(place.run, 0)
    epoch.source.status.reads_ahead = False
    epoch.read_ahead(count)
    if not epoch.output.waiting:
        ending = epoch.output.ending
        raise ValueError(_NO_DATA) if isinstance(ending, StopIteration | None) else ending
    epoch.source.status.reads_ahead = True
    pipeline.runner.announce()
    return epoch


def _tried(pipeline: Pipeline, epoch: Epoch, count: int) -> Epoch | None:
    """Returns the epoch, read ahead. None if that has shown that the plan must be made again."""
    output, status = epoch.output, epoch.source.status
    status.reads_ahead = epoch.source.capture is not None
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as checks:
        cleanup.callback(output.close)
        check = None if epoch.is_cached else epoch.source.start_check()
        checks.callback(check.close if check else lambda: None)
        epoch.read_ahead(1)
        has_room = pipeline.runner.pools.stats.memory_bytes < free_memory_bytes() / 2
        if check and has_room and output.waiting and epoch.source.capture:
            check.begin()
        epoch.read_ahead(count)
        if pipeline.files.is_void:
            return None
        error = output.ending
        is_empty = status.end is not None and not pipeline.steps_for(status.end.total)
        is_foreign = isinstance(error, _FOREIGN) or not (output.waiting or is_empty)
        failed = f"a copy of it failed in another process ({error!r})"
        if (
            pipeline.mapper
            and epoch.mapped
            and epoch.mapped.has_failed
            and isinstance(error, _FOREIGN)
        ):
            pipeline.mapper.stay_in_process(failed, _IMPORT_IT)
            return None
        if epoch.source.capture and is_foreign and not isinstance(error, WorkerError):
            pipeline.runner.stay_in_process(failed)
            return None
        if epoch.source.capture and is_empty and not epoch.source.total:
            pipeline.runner.stay_in_process(_EMPTY_COPY)  # Such as one that reads descriptor 0.
            return None
        may_compare = has_room and epoch.source.capture and (output.waiting or is_empty)
        may_compare = may_compare and not pipeline.files.has_removed
        if check and may_compare and _moves_source(pipeline, check):
            return None
        if is_empty and (total := epoch.source.total):
            raise ValueError(_NO_BATCH.format(total, pipeline.batch_size))
        if not output.waiting:
            raise ValueError(_NO_DATA) if is_empty or not error else error
        if not pipeline.files.has_removed and _moves_map_fn(pipeline, epoch):
            return None
        status.reads_ahead = True
        cleanup.pop_all()
    return epoch


def _moves_source(pipeline: Pipeline, check: StartCheck) -> bool:
    """Compares the source with its copy. Returns whether that has changed how it is to be run."""
    with pipeline.runner.rewound():
        refusal = check.refusal()
    if refusal:
        pipeline.runner.stay_in_process(refusal.why, refusal.fix, refusal.file, refusal.line)
    return bool(refusal) or check.has_set_up


def _moves_map_fn(pipeline: Pipeline, epoch: Epoch) -> bool:
    """Compares `map_fn` with its copy. Returns whether that has changed how it is to be run."""
    mapper, block = pipeline.mapper, epoch.mapped and epoch.mapped.take_first_input()
    check = mapper.start_check(block) if mapper and block and not mapper.is_in_process else None
    if mapper is None or check is None:
        return False
    with contextlib.closing(check):
        if refusal := check.refusal():
            mapper.stay_in_process(refusal.why, refusal.fix)
    return bool(refusal) or check.has_set_up


def _read_a_few(stage: SourceStage, runner: SourceRunner) -> None:
    """Reads elements until the guards have judged a worker's result, or time is up."""
    began = None
    for _ in stage:
        began = began or (time.monotonic() if stage.position else None)
        is_judged = stage.status.is_clean or runner.plan.strategy in ("serial", "sharded")
        limit_s = _TRIAL_S if is_judged else _LONGEST_TRIAL_S
        is_late = began and stage.position > 1 and time.monotonic() > began + limit_s
        if is_late or runner.is_in_process or stage.position >= 3 * FIRST_ELEMENTS:
            return


def dry_run(source: Source, options: Options) -> Plan:
    """The plan for a source, after the guards have seen its first elements."""
    options = replace(options, cache=False, map_fn=None, shuffle_buffer=None, batch_size=None)
    if options.reuse and options.reuse.folder:  # A trial leaves nothing in the user's store.
        options = replace(options, reuse=Request())
    with contextlib.closing(Pipeline(source, options)) as pipeline:
        runner = pipeline.runner
        runner.pools.workers.is_trial = runner.pools.leaders.is_trial = True
        runner.make_plan()
        pipeline.files.begin()
        if runner.capture() and (runner.plan.strategy != "serial" or options.reuse):
            stage = SourceStage(runner, runner.start_run(0, options.seeds, Span()))
            with contextlib.closing(stage), contextlib.ExitStack() as checks:
                with contextlib.suppress(StartAgain):
                    _read_a_few(stage, runner)
                if check := not pipeline.files.is_void and stage.start_check():
                    checks.callback(check.close)
                    if _moves_source(pipeline, check) and check.has_set_up:
                        return dry_run(source, options)
        notes = []
        if calls := () if runner.is_in_process else pipeline.status().quicker_calls:
            notes.append(f"Replaced by quicker calls with the same bytes: {', '.join(calls)}.")
        if pipeline.reuse:
            notes.append(NEEDS_WORKERS if runner.is_in_process else pipeline.reuse.description())
        return replace(runner.plan, _notes="\n\n".join(notes))
