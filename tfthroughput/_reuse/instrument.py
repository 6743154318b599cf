"""Compiles every function that a source can reach with the calls that `runtime` answers."""

import ast
import importlib
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from tfthroughput._reuse import transforms
from tfthroughput._reuse.emit import UNREPORTED, Emitter
from tfthroughput._reuse.liveness import mentioned
from tfthroughput._reuse.program import MARK, Program
from tfthroughput._reuse.read_paths import is_private
from tfthroughput._rewrite.text import INLINE, CodeKey, Refusal, Text, key_of
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import logger
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library, is_own_file

# Where Keras's `flow_from_directory` loads one sample after another.
_LIBRARY_LOOP = "BatchFromFilesMixin", "_get_batches_of_transformed_samples"
_UNREAD = {"Match", "TryStar", "AsyncFunctionDef", "Await", "TypeAlias"}
_REFLECTIVE = frozenset({"locals", "globals", "eval", "exec", "vars", "dir", "__import__"})


def library_loop(module: str) -> FunctionType | None:
    """The loop over samples in a library's module, if it has one that is instrumented."""
    owner = getattr(importlib.import_module(module), _LIBRARY_LOOP[0], None)
    return getattr(owner, _LIBRARY_LOOP[1], None)


class Instrumenter:
    """Instruments the functions that a source can reach, each once."""

    def __init__(self) -> None:
        self.program = Program()
        self._split: dict[CodeKey, list[ast.stmt]] = {}
        self._texts: dict[CodeKey, Text | None] = {}
        self._patches: dict[tuple[CodeKey, CodeType], CodeType] = {}  # By original and split.
        self._shadowed = frozenset[str]()

    def note_split(self, text: Text, body: list[ast.stmt]) -> CodeType:
        """As `text.compile(body)`. The rewriter calls it, so that its output is instrumented."""
        self._split[key_of(text.code)] = body
        return text.compile(body)

    def patches(self, walk: Walk, split: Mapping[CodeKey, CodeType]) -> dict[CodeKey, CodeType]:
        """New code for every function, to be used in place of the rewriter's `split`."""
        functions = {f: None for found in walk.functions.values() for f in found}
        modules = sorted({f.__module__ for f in functions if is_library(f.__module__)})
        loops = {module: loop for module in modules if (loop := library_loop(module))}
        self.program.libraries = tuple(loops)
        own = [f for f in functions if not is_library(f.__globals__.get("__name__"))]
        self._shadowed |= UNREPORTED & {name for f in own for name in f.__globals__}
        codes = {key_of(c): c for f in [*own, *loops.values()] for c in nested_code(f.__code__)}
        self._texts |= {key: _readable(c) for key, c in codes.items() if key not in self._texts}
        composes = frozenset(self._names_of_composes(walk))
        properties = {slot.name for slot in walk.slots.values() if type(slot.get()) is property}
        self._splitter = lambda body: transforms.Splitter(body, composes, properties)
        patches = dict(split)
        for key, code in codes.items():
            if text := self._texts[key]:
                plain = split.get(key, code)
                if (key, plain) not in self._patches:
                    body = self._split[key] if key in split else text.body()
                    self._patches[key, plain] = self._instrumented(text, body, plain)
                patches[key] = self._patches[key, plain]
        return patches

    def _names_of_composes(self, walk: Walk) -> Iterator[str]:
        if "albumentations" in walk.libraries:
            yield "image="
        for name, functions in walk.functions.items():  # An object's name leads to its `__call__`.
            texts = filter(None, (self._texts.get(key_of(f.__code__)) for f in functions))
            if any(map(transforms.list_behind, texts)):
                yield name

    def _instrumented(self, text: Text, body: list[ast.stmt], plain: CodeType) -> CodeType:
        """Falls back to `plain`, which has no mark, so that calls of it are never skipped."""
        inner = [code for code in list(nested_code(plain))[1:] if code.co_name not in INLINE]
        unseen = {(c.co_name, c.co_firstlineno) for c in inner if not self._texts.get(key_of(c))}
        try:
            function = Emitter(text, body, unseen, self._shadowed, self._splitter)
            code = _with_inner_of(plain, text.compile(function.emit()))
        except Exception:  # Whatever trips the analysis, the source can still run.
            logger.debug("Could not prepare %s for reuse", text.code, exc_info=True)
            # No call reports that a generator expression runs, so nothing would notice this one.
            self.program.is_usable &= plain.co_name != "<genexpr>"
            return plain
        self.program.functions[function.name] = function.term
        self.program.chains |= function.chains
        if attribute := transforms.list_behind(text):
            self.program.lists[function.name] = attribute
        return code.replace(co_consts=(*code.co_consts, MARK + function.name))


def _with_inner_of(plain: CodeType, code: CodeType) -> CodeType:
    """`code` with the very functions that are nested in `plain`, so that their patches apply."""

    def is_part(code: CodeType) -> bool:
        return code.co_name in INLINE or code.co_varnames[:1] == ("_tft_run",)

    def inner(code: CodeType) -> list[CodeType]:
        found = (constant for constant in code.co_consts if isinstance(constant, CodeType))
        return [function for c in found for function in (inner(c) if is_part(c) else [c])]

    def outline(outer: CodeType) -> list[object]:
        return [(c.co_name, c.co_firstlineno, c.co_freevars, c.co_names) for c in inner(outer)]

    def swapped(constant: Any, is_top: bool = False) -> Any:
        if not isinstance(constant, CodeType):
            return constant
        if is_top or is_part(constant):
            return constant.replace(co_consts=tuple(map(swapped, constant.co_consts)))
        return originals.pop(0)

    if (outline(plain), plain.co_freevars) != (outline(code), code.co_freevars):
        raise ValueError("The nested functions do not correspond.")
    originals = inner(plain)
    return swapped(code, is_top=True)


def _readable(code: CodeType) -> Text | None:
    if code.co_name in INLINE or is_own_file(code.co_filename):
        return None
    try:
        text = Text(code)
    except Refusal as refusal:
        logger.debug("No reuse in %s: %s", code, refusal.why)
        return None
    names = mentioned(text.tree)
    is_odd = any(type(node).__name__ in _UNREAD for node in ast.walk(text.tree))
    is_odd |= bool(names & _REFLECTIVE) or any(map(is_private, names))
    return None if is_odd else text
