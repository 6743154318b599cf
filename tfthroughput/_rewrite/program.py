"""The functions that a source can reach, analysed on demand."""

import ast
import builtins
import dis
import inspect
from collections.abc import Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import STREAM, Effects, Summary, path_of, root_of
from tfthroughput._rewrite.flow import Flow
from tfthroughput._rewrite.memo_dicts import logging_memos, memo_names
from tfthroughput._rewrite.normalise import (
    Normaliser,
    is_yield,
    name_of,
    own_nodes,
    spell_out_indexing,
)
from tfthroughput._rewrite.scratch import repositioned, scratch_assignments
from tfthroughput._rewrite.slicing import Slice, cost, lasting_writes, thin_slice, whole_cost
from tfthroughput._rewrite.text import INLINE, Refusal, Text, parameters_of
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library


class Program:
    """Finds callees by name among the reachable functions.

    Args:
        functions: The functions of the user's that the source can reach, by every name that they
            go by.
        indexables: Names of objects and classes for which `[]` runs one of those functions.
        has_arrays_on_disk: Whether any other `[]` may load, as that of an HDF5 dataset does.
        expects_scratch: Whether to take assignments that look like scratch not to last.

    Attributes:
        has_scratch: Whether any function that has been analysed has such an assignment.
        has_repositioned: Whether any seeks before it reads, which is scratch in the same way.
    """

    def __init__(
        self,
        functions: Mapping[str, list[FunctionType]],
        indexables: set[str],
        has_arrays_on_disk: bool = False,
        expects_scratch: bool = False,
    ) -> None:
        self.indexables, self.expects_scratch = indexables, expects_scratch
        self.has_arrays_on_disk = has_arrays_on_disk
        self.has_scratch = self.has_repositioned = False
        self.named: dict[str, list[Function]] = {}
        self.all: dict[CodeType, Function] = {}
        self.root: Function | None = None
        for name, found in functions.items():
            for function in found:
                self._add(name, function.__code__, function.__globals__)
                owner = function.__qualname__.rpartition(".")[0]
                self.all[function.__code__].is_in_class |= owner[-1:] not in ("", ">")
                for inner in list(nested_code(function.__code__))[1:]:
                    self._add(inner.co_name, inner, function.__globals__)

    def _add(self, name: str, code: CodeType, namespace: dict[str, Any]) -> None:
        function = self.all.setdefault(code, Function(self, code, namespace))
        if function not in self.named.setdefault(name, []):
            self.named[name].append(function)

    @cached_property
    def iterators(self) -> list["Function"]:
        """The functions that may run when the root iterates over something."""
        nexts = self.named.get("__next__", [])
        generators = [f for f in self.all.values() if f.is_generator and not self._is_eager(f)]
        return [f for f in [*generators, *nexts] if f is not self.root and not f.is_context]

    @cached_property
    def memos(self) -> frozenset[str]:
        """The names of the hand-written memos, of which every use can be seen."""
        functions = [f for f in self.all.values() if f.code.co_name not in INLINE]
        if any(not calls.REFLECTION.isdisjoint(f.code.co_names) for f in functions):
            return frozenset()
        tests = [f for f in functions if _may_fill_a_memo(f.code)]
        names = memo_names(f.text.tree for f in tests if f.text)
        users = [f for f in functions if not names.isdisjoint(names_of(f.code))]
        if not all(f.text for f in users):
            return frozenset()
        return names & memo_names(f.text.tree for f in users if f.text)

    def _is_eager(self, function: "Function") -> bool:
        """Whether this is a generator expression that is used up where it stands."""
        if function.code.co_name != "<genexpr>":
            return False
        for outer in self.all.values():
            if function.code in outer.code.co_consts and outer.text:
                for call in ast.walk(outer.text.tree):
                    if isinstance(call, ast.Call) and name_of(call.func) in calls.EAGER:
                        lines = [a.lineno for a in call.args if isinstance(a, ast.GeneratorExp)]
                        if function.code.co_firstlineno in lines:
                            return True
        return False


def names_of(code: CodeType) -> set[str]:
    """Returns the names of the variables and attributes in some code, and in that inside it."""
    parts = nested_code(code)
    return {n for c in parts for n in (*c.co_names, *c.co_varnames, *c.co_cellvars, *c.co_freevars)}


def _may_fill_a_memo(code: CodeType) -> bool:
    return dis.opmap["STORE_SUBSCR"] in code.co_code[::2]


class Function:
    """One function of the program, and the scope in which its statements are read."""

    def __init__(self, program: Program, code: CodeType, namespace: dict[str, Any]) -> None:
        self.program, self.code, self.namespace = program, code, namespace
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.is_in_class = False
        self.refusal: Refusal | None = None
        self.called: set[Function] = set()
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._summary: Summary | None = None
        self.is_busy = False
        self._iteration: Summary | None = None

    @cached_property
    def text(self) -> Text | None:
        try:
            return Text(self.code)
        except Refusal as refusal:
            self.refusal = refusal
            return None

    def _has_decorator(self, name: str) -> bool:
        return name in map(name_of, self.text.tree.decorator_list if self.text else [])

    @property
    def is_context(self) -> bool:
        """Whether it runs round the body of a `with`, and so is all cursor or all payload."""
        return self._has_decorator("contextmanager")

    @cached_property
    def is_method(self) -> bool:
        is_static = self._has_decorator("staticmethod")
        return self.parameters[:1] == ["self"] or (self.is_in_class and not is_static)

    @cached_property
    def declarations(self) -> list[ast.Global | ast.Nonlocal]:
        statements = self.text.tree.body if self.text else []
        nodes = (node for statement in statements for node in own_nodes(statement))
        return [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]

    @cached_property
    def outer_names(self) -> set[str]:
        return {name for node in self.declarations for name in node.names}

    @cached_property
    def parameters(self) -> list[str]:
        return parameters_of(self.code)

    def body(self, declarations: bool = True) -> list[ast.stmt]:
        """As `Text.body`, with the uses of memos logged."""
        assert self.text
        return logging_memos(self.text.body(declarations), self.program.memos)

    def analyse(self) -> tuple[list[ast.stmt], Flow] | None:
        """A new normalised body and its graph; None if the function cannot be read."""
        if self.text is None:
            return None
        normaliser = Normaliser(self.code.co_filename, self._may_change_state, self._may_load)
        try:
            body = normaliser.body(spell_out_indexing(self.body(), self.program.indexables))
        except Refusal as refusal:
            self.refusal = refusal
            return None
        flow = Flow(body, self, [*self.parameters, *self.outer_names])
        if not self.is_generator and (scratch := scratch_assignments(body)):
            self.program.has_scratch = True
            flow.scratch = scratch if self.program.expects_scratch else set()
        return body, flow

    def _may_change_state(self, value: ast.expr) -> bool:
        steps = Effects(self, value).steps
        return any(self.callees(step.func) or self.program.iterators for step in steps)

    def _may_load(self, items: ast.expr) -> bool:
        is_plain = isinstance(items, ast.Call) and name_of(items.func) in calls.PLAIN_ITERABLES
        return not is_plain and self.iteration().cost >= calls.UNKNOWN

    @property
    def has_arrays_on_disk(self) -> bool:
        return self.program.has_arrays_on_disk

    def is_module(self, name: str) -> bool:
        is_global = name not in self._locals and isinstance(self.namespace.get(name), ModuleType)
        return is_global or name in self._imports

    @cached_property
    def _repositioned(self) -> set[str]:
        found = repositioned(self.text.tree, self.is_generator) if self.text else set()
        self.program.has_repositioned |= bool(found)
        return found

    def is_repositioned(self, path: str | None) -> bool:
        return path in self._repositioned and self.program.expects_scratch

    @cached_property
    def _imports(self) -> dict[str, str]:
        """For each name that an `import` in this function binds, the module that it is from."""
        nodes = ast.walk(self.text.tree) if self.text else ()
        return {
            alias.asname or root_of(alias.name): getattr(node, "module", None) or alias.name
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }

    def functions_for(self, function: ast.expr) -> list["Function"]:
        """The user's functions that calling this expression may run."""
        path, name = path_of(function) or "", name_of(function)
        if isinstance(function, ast.Name):
            value = self.namespace.get(name, getattr(builtins, name, None))
            is_foreign = name not in self._locals and is_library(getattr(value, "__module__", None))
            names = [] if is_foreign else [name]
        elif path and self.is_module(root_of(path)):
            module = self._imports.get(root_of(path)) or self.namespace[root_of(path)].__name__
            names = [] if is_library(module) else [name]
        else:
            names = [name]
        found = [f for name in names for f in self.program.named.get(name, [])]
        if isinstance(function, ast.Attribute) and root_of(path or "_") != "self":
            is_common = name in calls.CHEAP and not self.is_module(root_of(path or "_"))
            found = [f for f in found if not is_common or (f.is_method and name not in calls.INERT)]
        return found

    def callees(self, function: ast.expr) -> list[Summary]:
        found = self.functions_for(function)
        self.called.update(found)
        return [Summary(calls.TINY, calls.TINY) if f.is_generator else f.summary for f in found]

    def iteration(self) -> Summary:
        """What advancing an unknown iterator may cost: as much as the costliest in the program."""
        if self._iteration is None:
            self._iteration = Summary(calls.TINY, calls.TINY)
            others = [f for f in self.program.iterators if f is not self]
            self.called.update(others)
            summaries = [f.summary for f in others if not f.is_busy]
            dearest = max(summaries, key=lambda summary: summary.cost, default=self._iteration)
            self._iteration = Summary(dearest.cost, dearest.thin_cost)
        return self._iteration

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            self._summary = Summary(is_method=self.is_method)  # What a recursive call sees.
            self.is_busy = True
            if analysis := self.analyse():
                self._summary = self._summarise(analysis[1])
            self.is_busy = False
        return self._summary

    def thin(self, flow: Flow) -> tuple[Slice, set[str]]:
        return thin_slice(flow, self.outer_names)

    def _summarise(self, flow: Flow) -> Summary:
        nodes = flow.nodes[1:-1]
        written: set[str] = set()
        for node, _ in lasting_writes(flow, nodes, self.outer_names):
            effects = node.effects
            written |= effects.changes | effects.advances | (effects.binds & self.outer_names)
        read = {path for node in nodes for path in node.used}
        per_result = yield_weight(flow)
        return Summary(
            cost=whole_cost(nodes) / per_result,
            thin_cost=cost(self.thin(flow)[0], nodes) / per_result,
            reads=self._exported(read) | {STREAM},
            writes=self._exported(written - {STREAM}),
            is_method=self.is_method,
            rewinds=not flow.has_replay and any(node.effects.rewinds for node in nodes),
        )

    def _exported(self, paths: set[str]) -> set[str]:
        """Those of `paths` that a caller can see, in the terms of a `Summary`."""
        exported = set()
        for path in paths:
            root = root_of(path)
            if root in self.parameters:
                exported.add(f"{self.parameters.index(root)}{path[len(root) :]}")
            elif root.startswith("::"):
                exported.add(root)
            elif root.isidentifier() and (
                root not in self._locals or root in self.code.co_freevars
            ):
                exported.add(f"::{root}")
        return {path for path in exported if not path.startswith("::_tft")}


def yield_weight(flow: Flow) -> float:
    """How many results a function is taken to give."""
    return sum(node.weight for node in flow.nodes if is_yield(node.statement)) or 1.0
