"""A state machine over what a consumer can do to a loader, across its options.

python -m tests.converter.operations SEED COUNT
"""

import contextlib
import itertools
import sys
import tempfile
import time
import warnings

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.converter import operation_sources as sources
from tfthroughput import Loader, to_tf_dataset

COUNT, PEEK = sources.COUNT, 8
OPTIONS = st.fixed_dictionaries(
    {
        "workers": st.sampled_from([0, 1, 2, 2, 3]),
        "batch_size": st.sampled_from([None, 2]),
        "shuffle_buffer": st.sampled_from([None, 5]),
        "map_fn": st.sampled_from([None, sources.with_new_draw]),
        "cache": st.sampled_from([None, None, True, "folder"]),
        "restart": st.sampled_from([True, True, False]),
        "prefetch": st.sampled_from([0, 2]),
    }
)
KINDS = st.sampled_from(["indexed", "generator", "with a tail", "sharded", "single use"])


class Reader:
    """An iterator, and the samples that it has given."""

    def __init__(self, data):
        self.iterator, self.rows, self.steps = iter(data), [], 0


class Machine(RuleBasedStateMachine):
    runs = 0

    @initialize(kind=KINDS, options=OPTIONS, through_tf=st.sampled_from([False] * 3 + [True]))
    def convert(self, kind, options, through_tf):
        Machine.runs += 1
        self.cleanup, self.others = contextlib.ExitStack(), set(self.children())
        self.kind, self.options, self.source = kind, dict(options), sources.make(kind)
        if options["cache"] == "folder":
            folder = self.cleanup.enter_context(tempfile.TemporaryDirectory())
            self.options["cache"] = kind == "single use" or folder
        shards = {"shards": range(sources.SHARDS)} if kind == "sharded" else {}
        self.data = (to_tf_dataset if through_tf else Loader)(self.source, **self.options, **shards)
        self.readers, self.draws, self.used = [], set(), []
        self.finished = self.kills = 0
        self.may_peek = True

    @staticmethod
    def children():
        return psutil.Process().children(recursive=True)

    @property
    def has_room(self):
        is_in_process = self.kind == "single use" or self.options["workers"] == 0
        is_exclusive = (is_in_process and self.kind != "indexed") or not self.options["restart"]
        most = 1 if is_exclusive else 3
        is_used_up = self.kind == "single use" and self.finished
        return self.data is not None and len(self.readers) < most and not is_used_up

    def advance(self, reader, count):
        batches = list(itertools.islice(reader.iterator, count))
        reader.rows += [row for batch in batches for row in np.array(batch).reshape(-1, 2).tolist()]
        reader.steps += len(batches)
        samples = [*self.used, *(int(sample) for sample, _ in reader.rows)]
        if self.options["shuffle_buffer"]:
            assert len(set(samples)) == len(samples)
        else:
            assert samples == list(range(len(samples)))
        if len(batches) < count or len(samples) == COUNT:
            assert sorted(samples) == list(range(COUNT))
            assert list(reader.iterator) == []
            self.finished, self.may_peek, self.used = self.finished + 1, True, []
            self.retire(reader, has_counted=True)

    def retire(self, reader, has_counted):
        """No draw of an epoch that counts may ever come again, unless it is from the cache."""
        self.readers.remove(reader)
        reader.iterator = None
        if has_counted and (self.options["map_fn"] or not self.options["cache"]):
            draws = [draw for _, draw in reader.rows]
            assert len(set(draws) - self.draws) == len(draws)
            self.draws.update(draws)

    def start(self):
        self.readers.append(Reader(self.data))
        return self.readers[-1]

    def end(self, reader):
        is_short = reader.steps < PEEK and self.options["restart"]
        if (self.kind == "single use" or not self.options["restart"]) and not is_short:
            self.used += [int(sample) for sample, _ in reader.rows]
        is_peek = is_short and (self.may_peek or self.kind == "single use")
        self.may_peek &= not reader.steps
        self.retire(reader, has_counted=not is_peek)

    @precondition(lambda self: self.has_room)
    @rule(count=st.integers(1, 3))
    def peek(self, count):
        self.advance(reader := self.start(), count)
        if reader in self.readers:
            self.end(reader)

    @precondition(lambda self: self.has_room)
    @rule(count=st.sampled_from([1, 9, 100]))
    def iterate(self, count):
        self.advance(self.start(), count)

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 2), count=st.sampled_from([1, 6, 100]))
    def go_on(self, which, count):
        self.advance(self.readers[which % len(self.readers)], count)

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 2))
    def drop(self, which):
        self.end(self.readers[which % len(self.readers)])

    @precondition(lambda self: self.has_room and not self.readers)
    @rule()
    def zip(self):
        self.start()
        if self.has_room:
            self.start()
        while self.readers:
            for reader in list(self.readers):
                self.advance(reader, 1)

    @precondition(lambda self: self.data is not None and self.kills < 3)
    @rule(which=st.integers(0, 9))
    def kill_a_worker(self, which):
        ours = sorted(set(self.children()) - self.others, key=lambda process: process.pid)
        self.kills += 1
        with contextlib.suppress(psutil.NoSuchProcess, ZeroDivisionError):
            ours[which % len(ours)].kill()
        # A second death at the same place is rightly an error, so all get past this one first.
        for reader in list(self.readers):
            self.advance(reader, 100)

    @precondition(lambda self: isinstance(self.data, Loader) and self.finished + self.kills)
    @rule()
    def close(self):
        self.data.close()
        for iterator in [iter(self.data), *(reader.iterator for reader in self.readers)]:
            with pytest.raises(RuntimeError, match="closed"):
                next(iterator)
        self.data, self.readers = None, []

    @rule()
    def pause(self):
        time.sleep(0.01)

    @invariant()
    def on_epoch_end_runs_once_for_each_finished_epoch(self):
        assert self.kind != "indexed" or self.source.epochs == self.finished

    def teardown(self):
        if hasattr(self, "data"):
            self.data = self.readers = None
            self.cleanup.close()


def main(number, count):
    """Returns how many sequences were run."""
    Machine.runs = 0
    options = settings(
        max_examples=count,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings(), Loader(range(3)):  # It keeps the fork server.
        warnings.simplefilter("ignore")
        run_state_machine_as_test(seed(number)(Machine), settings=options)
    return Machine.runs


if __name__ == "__main__":
    print(main(*map(int, sys.argv[1:])), "sequences, no mismatch")
