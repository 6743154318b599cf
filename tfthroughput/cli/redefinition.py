"""Tells whether a part-read generator can find its place again once a notebook cell is rerun.

Workers cannot take a function that is defined anew. A new copy of the generator has to read its
way to the place, which is the same place only if nothing that led there has changed.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tfthroughput._data.bookmarks import known_bookmark
from tfthroughput._data.options import Options
from tfthroughput._data.pipeline import Pipeline
from tfthroughput._data.source_files import SourceFiles
from tfthroughput._rewrite.normalise import bodies, is_yield, name_of
from tfthroughput._rewrite.program import Function, Program, names_of
from tfthroughput._rewrite.slicing import WHOLE
from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.source import Source, source_of
from tfthroughput._tf.bridge import GraphLoader
from tfthroughput._util.log import tolerating


class FilesRead:
    """The files and folders that a pipeline's leader has read, and so the cursor."""

    def __init__(self, pipeline: Pipeline) -> None:
        runner = pipeline.runner
        self._files = SourceFiles(runner.source, [runner.pools.leaders], lambda: False, None)
        self._following = contextlib.ExitStack()
        self._record = self._following.enter_context(self._files.following({}))

    def changed(self) -> str | None:
        """Returns the path of one that has changed since."""
        return self._files.change_in(self._record())


class NotebookLoader(GraphLoader):
    """A loader that notes the files which have led its generator to its place."""

    def _pipeline(self, source: Source, options: Options) -> Pipeline:
        pipeline = super()._pipeline(source, options)
        self._files_read = FilesRead(pipeline)
        return pipeline


@dataclass(frozen=True)
class Reach:
    """The functions that a generator can reach, by name, and the state that it starts from."""

    functions: dict[str, list[Any]]
    codes: dict[int, CodeType]
    digests: dict[str, bytes]

    def lacks_code_of(self, earlier: "Reach") -> bool:
        return not earlier.codes.keys() <= self.codes.keys()

    def changed_value(self, earlier: "Reach") -> str | None:
        names = (self.digests.keys() & earlier.digests.keys()) - self.functions.keys()
        return min((n for n in names if self.digests[n] != earlier.digests[n]), default=None)

    def changed_cursor(self, earlier: "Reach") -> str | None:
        """Returns a function with other code that may decide how far the generator has got."""
        program, old = Program(self.functions, set()), set(earlier.codes.values())
        steering = {name for function in program.iterators for name in _steering(function)}
        for name in (waiting := sorted(steering)):
            for function in self.functions.get(name, ()):
                if function.__code__ not in old:
                    return name
                waiting += sorted(names_of(function.__code__) - {*waiting})
        return None


def _steering(function: Function) -> Iterator[str]:
    """Yields the names that bear on when a generator yields, and on what it keeps in between."""
    if (analysis := function.analyse()) is None:
        yield from names_of(function.code)
        return
    for node, level in function.thin(analysis[1])[0].items():
        yield from (name_of(step.func) for step in node.effects.steps)
        if level == WHOLE and not is_yield(node.statement):
            inner = {statement for body in bodies(node.statement) for statement in body}
            parts = (part for part in ast.iter_child_nodes(node.statement) if part not in inner)
            used = (one for part in parts for one in ast.walk(part) if isinstance(one, ast.expr))
            yield from map(name_of, used)


def reach_of(generator: Any) -> Reach | None:
    """Returns None if the generator runs in this process, where it sees every change itself."""
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    mirrors = (bookmark := known_bookmark(generator)) and bookmark.mirrors
    rewound = mirrors.rewound() if mirrors else contextlib.nullcontext()
    with tolerating("look into a generator", Uncopyable), rewound:
        walk = snapshot.survey(source_of(generator), reads_random=False)
        return Reach(dict(walk.functions), {id(c): c for c in walk.codes}, dict(walk.digests))
    return None
