"""Runs a pipeline's Python in a worker process. Workers import this, so it loads no TensorFlow.

Results are pickled just as the user's code gave them. TensorFlow then casts or refuses them in the
training process, as it would have without workers.
"""

import functools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel
from tfthroughput._exec.messages import Result, Task
from tfthroughput._exec.serialization import unpack
from tfthroughput._speculate.guarded import Guard, guarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state.pipes import ReadsOnce
from tfthroughput._util import audit_events
from tfthroughput._util.files import is_write
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_called_from

DRAWS_SEEDED = "it draws from a seeded random stream"
_CHANGES = {"os.link", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.putenv", "os.chdir"}
_NO_RESULT = np.empty(0, np.uint8)


def pickled(value: Any) -> np.ndarray:
    """Returns the value's pickle as an array, which can travel through shared memory."""
    return np.frombuffer(cloudpickle.dumps(value), np.uint8)


def is_pipe(path: Any) -> bool:
    """Tells whether `path` names a pipe or a terminal, whose contents can be read only once."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    is_endless = path in (os.devnull, "/dev/urandom")
    return not is_endless and (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISSOCK(mode))


class GeneratorCall:
    """An iterable whose every pass calls `function`, as `from_generator` does."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function, self.arguments = function, tuple(arguments)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function(*self.arguments))


class Request(NamedTuple):
    """One call for a worker to make.

    Attributes:
        key: Seeds its random draws.
        streams: The states of the global random streams, if it repeats a call of the training
            process.
    """

    key: int
    arguments: tuple[Any, ...]
    streams: list[Any] | None = None


class _Actions:
    """Stops a call before it does what must happen once and in order, and notes what that was."""

    def __init__(self) -> None:
        self.is_watching = False
        self.refused: str | None = None

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_watching:
            return
        writes = event != "open" or (is_write(event, args) and args[0] != os.devnull)
        if writes and not is_called_from(("importlib.", "_frozen_importlib")):
            self.refused = "it changes a file or the environment"
            raise PermissionError(self.refused)


@functools.cache
def _watched_actions() -> _Actions:
    audit_events.listen({"open", *_CHANGES}.__contains__, actions := _Actions())
    return actions


@dataclass(frozen=True)
class CallJob(SourceJob):
    """Makes calls of a `numpy_function` or a `py_function`. A task is a list of `Request`s.

    Each gives a block with the pickled result, which is empty if the call raised an error. A task's
    `changed` says why its results are void, if they are.

    Attributes:
        takes_tensors: Whether it is a `py_function`.
        has_seeded_streams: Whether the script has seeded the global random streams.
        may_reseed: Whether the user has asked for draws that follow from a `seed` option.
    """

    takes_tensors: bool = False
    has_seeded_streams: bool = False
    may_reseed: bool = False
    seeds_the_unseeded = False

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        loaded, walk = self.load(channel)
        function, actions = loaded.source.value, _watched_actions()
        free, seeded = [], []
        for generator in walk.random_generators:
            if self.may_reseed or seeding.digest_of(generator) in self.snapshot.unseeded:
                free.append(generator)
            else:
                seeded.append(generator)
        states = list(map(seeding.random_state, free))

        def seeded_digests() -> list[bytes]:
            is_kept = self.has_seeded_streams and not self.may_reseed
            shared = [seeding.shared_digest()] if is_kept else []
            return [*shared, *map(seeding.digest_of, seeded)]

        def result_of(request: Request) -> np.ndarray:
            for generator, state in zip(free, states, strict=True):
                seeding.set_random_state(generator, state)
            seeding.seed_all(request.key, () if request.streams else free, walk.libraries)
            for generator, state in zip(seeding.SHARED, request.streams or (), strict=False):
                seeding.set_random_state(generator, state)
            arguments = self._converted(request.arguments)
            result, before = _NO_RESULT, seeded_digests()
            actions.is_watching = True
            try:
                with tolerating("make a call ahead", Exception, SystemExit):
                    result = pickled(function(*arguments))
            except ReadsOnce:
                actions.refused = "it reads a pipe"
            actions.is_watching = False
            if seeded_digests() != before:
                actions.refused = DRAWS_SEEDED
            is_unrepeatable = request.streams and seeding.entropy.place[1]
            return _NO_RESULT if is_unrepeatable else result

        def blocks_for(task: Task) -> Iterator[Block]:
            for request in unpack(task.work, channel.memory(task.address)):
                yield Block.of(result_of(request))

        do = guarded(channel, blocks_for, Guard({"source": function}))

        def do_and_explain(task: Task) -> Result:
            actions.refused = None
            result = do(task)
            name = result.details.changed
            why = actions.refused or (name and changes(name))
            return replace(result, details=replace(result.details, changed=why))

        return do_and_explain

    def _converted(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.takes_tensors:
            return arguments
        import tensorflow as tf

        def tensor(value: Any) -> Any:
            is_text = getattr(value, "dtype", None) == np.dtype(object)  # It may be empty.
            return tf.convert_to_tensor(value, tf.string if is_text else None)

        return tuple(map(tensor, arguments))


def changes(name: str) -> str:
    """Returns the reason to give for a function that changes the state with this name."""
    return f"it changes `{name}`" if name.isidentifier() and name != "source" else "it keeps state"
