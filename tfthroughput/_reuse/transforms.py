"""Splits a list of transforms, or a `Compose`, into its fixed first steps and the rest.

`Splitter` writes `compose(x)` as `rest(compose, first(compose, x))`. Together they do what the one
call does, so which steps count as fixed is only a guess. The first call is then a step like any
other, and is kept with the decoding before it.
"""

import ast
import collections
import functools
import itertools
import re
from collections.abc import Callable, Container, Iterable
from types import CodeType
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._reuse.chains import is_lookup
from tfthroughput._reuse.liveness import may_swallow_errors
from tfthroughput._reuse.program import BUILTIN
from tfthroughput._rewrite.normalise import DEFERRED, name_of, template
from tfthroughput._rewrite.text import Text
from tfthroughput._state import scratch
from tfthroughput._state.kinds import package_of
from tfthroughput._util import libraries, syntax
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_CALLS = f"{BUILTIN}.transforms"
_DRAWS = re.compile(r"(?i:rand)|^_?(rng|uniform|normal|choice|shuffle)$")
_FIXED = libraries.by_module(lambda row: row.fixed_transforms)


def folded(loop: ast.AST) -> tuple[ast.expr, str] | None:
    """Returns `steps` and `x` for the statement `for step in steps: x = step(x)`."""
    if not (isinstance(loop, ast.For) and isinstance(loop.target, ast.Name) and not loop.orelse):
        return None
    pattern = rf"(?!{loop.target.id}\b)(\w+) = {loop.target.id}\(\1\)"
    match = re.fullmatch(pattern, ast.unparse(ast.Module(loop.body, [])))
    return (loop.iter, match[1]) if match else None


class Splitter(ast.NodeTransformer):
    """Writes those two calls for each such loop in a function, and each call of a `Compose`.

    Args:
        names: The names that a `Compose` goes by. `"image="` stands for any with that keyword.
        properties: Attributes that are computed, and so may not be read twice.
    """

    def __init__(
        self, function: ast.Module, names: Container[str], properties: Container[str]
    ) -> None:
        self._names, self._properties, nodes = names, properties, list(ast.walk(function))
        self._counts = collections.Counter(n.id for n in nodes if isinstance(n, ast.Name))
        handlers = (node for node in nodes if isinstance(node, ast.With | ast.ExceptHandler))
        self._catches = any(not isinstance(n, ast.With) or may_swallow_errors(n) for n in handlers)

    def visit(self, node: Any) -> Any:
        if isinstance(node, DEFERRED):
            return node
        loop = folded(node)
        if (
            loop
            and self._is_fixed(loop[0])
            and self._counts[node.target.id] == 2
            and not self._catches
        ):
            call = ast.Call(loop[0], [ast.Name(loop[1], ast.Load())], [])
            return template(f"{loop[1]} = IT", node, IT=self._split(call, node, True))
        node = self.generic_visit(node)
        if not (isinstance(node, ast.Call) and self._is_fixed(node.func)):
            return node
        has_image = not node.args and any(keyword.arg == "image" for keyword in node.keywords)
        is_compose = name_of(node.func) in self._names or (has_image and "image=" in self._names)
        return self._split(node, node, False) if is_compose else node

    def _is_fixed(self, node: ast.expr) -> bool:
        parts = (part for part in ast.walk(node) if isinstance(part, ast.Attribute))
        return is_lookup(node) and not any(part.attr in self._properties for part in parts)

    def _split(self, call: ast.Call, at: ast.AST, is_loop: bool) -> ast.expr:
        text = f"{_CALLS}.rest(STEPS, {is_loop}, {_CALLS}.first(SAME, {is_loop}))"
        new: Any = template(text, at, STEPS=call.func, SAME=syntax.copied(call.func))[0]
        new.value.args[2].args += call.args
        new.value.args[2].keywords = call.keywords
        return new.value


def list_behind(text: Text) -> str | None:
    """Returns `steps` for a `__call__` that only puts its argument through `self.steps`."""
    body = [s for s in text.tree.body if not isinstance(getattr(s, "value", None), ast.Constant)]
    is_short = (text.code.co_name, text.code.co_argcount, len(body)) == ("__call__", 2, 2)
    if not (is_short and (loop := folded(body[0]))):
        return None
    owner, value = text.code.co_varnames[:2]
    match = re.fullmatch(rf"{owner}\.(?!__)(\w+)", ast.unparse(loop[0]))
    is_plain = loop[1] == value and ast.unparse(body[1]) == f"return {value}"
    return match[1] if match and is_plain else None


def is_albumentations(value: object) -> bool:
    return package_of(value) == "albumentations" and is_library("albumentations")


@functools.lru_cache(maxsize=1024)
def _may_draw(code: CodeType) -> bool:
    return any(_DRAWS.search(name) for part in nested_code(code) for name in part.co_names)


def _looks_fixed(step: Any) -> bool:
    if is_albumentations(step):
        is_listed = type(step).__name__ in _FIXED["albumentations"]
        chooses = isinstance(getattr(step, "max_size", None), list | tuple)
        chooses |= "random" in str(getattr(step, "position", "")).lower()
        return is_listed and step.p >= 1 and not (chooses or step.deterministic or step.replay_mode)
    while type(step) is functools.partial:
        step = step.func
    code = getattr(step if hasattr(step, "__code__") else type(step).__call__, "__code__", None)
    return code is not None and not _may_draw(code)


def _applied(steps: Iterable[Any], callee: Callable[[Any], Any], value: Any) -> Any:
    for step in steps:
        value = callee(step)(value)
    return value


def _only_images(arguments: Arguments) -> bool:
    """Tells whether albumentations has nothing to do between the transforms of this call."""
    args, images = arguments
    if args or "image" not in images or images.keys() - {"image", "mask"}:
        return False
    sizes = {image.shape[:2] if type(image) is np.ndarray else None for image in images.values()}
    return len(sizes) == 1 and None not in sizes


class Transforms:
    """What instrumented code calls. `is_loop` says that `steps` was looped over, not called.

    Args:
        callee: As the runtime's.
        refuse: Rules out storing what is being computed.
        list_name: For an object whose `__call__` has a `list_behind`, returns that.
    """

    def __init__(
        self,
        callee: Callable[[Any], Any],
        refuse: Callable[[object], None],
        list_name: Callable[[Any], str | None],
    ) -> None:
        self._callee, self._refuse, self._list_name = callee, refuse, list_name

    def first(self, steps: Any, is_loop: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Applies the fixed steps. Returns how many there were, and the arguments for the rest."""
        fixed = self.fixed(steps, is_loop)
        if not is_albumentations(steps):
            if kwargs or len(args) != 1:
                return 0, args, kwargs
            return len(fixed), (_applied(fixed, self._callee, args[0]),), kwargs
        if not (fixed and _only_images((args, kwargs))):
            return 0, args, kwargs
        for step in fixed:
            before = _generators_of(step)
            kwargs = step(**kwargs)
            if _generators_of(step) != before:
                self._refuse("a draw")
        return len(fixed), args, kwargs

    def rest(self, steps: Any, is_loop: bool, begun: Any, /) -> Any:
        """Goes on from what `first` has returned."""
        count, args, kwargs = begun
        if is_loop or (count and not is_albumentations(steps)):
            others = itertools.islice(self._list_of(steps, is_loop), count, None)
            return _applied(others, self._callee, args[0])
        if count:
            with scratch.paused():
                steps, attributes = object.__new__(type(steps)), vars(steps)
                vars(steps).update(attributes, transforms=attributes["transforms"][count:])
        return self._callee(steps)(*args, **kwargs)

    def fixed(self, steps: Any, is_loop: bool) -> tuple[Any, ...]:
        """Returns the first of some transforms that seem to do the same on every call."""
        found = self._list_of(steps, is_loop)
        if type(found) not in (list, tuple):
            return ()
        is_theirs = is_albumentations(steps)
        found = itertools.takewhile(lambda step: is_albumentations(step) == is_theirs, found)
        with scratch.paused():
            return tuple(itertools.takewhile(_looks_fixed, found))

    def _list_of(self, steps: Any, is_loop: bool) -> Any:
        if is_loop:
            return steps
        if is_albumentations(steps):
            is_always = type(steps).__name__ == "Compose" and steps.p >= 1
            is_simple = is_always and not getattr(steps, "save_applied_params", False)
            return steps.transforms if is_simple and not steps.processors else None
        name = self._list_name(steps)
        return getattr(steps, name) if name and not hasattr(type(steps), name) else None


def _generators_of(step: Any) -> list[bytes]:
    with scratch.paused():
        held = [getattr(value, "bit_generator", value) for value in vars(step).values()]
    return [seeding.digest_of(value) for value in held if seeding.is_generator(value)]


def settings_of(step: Any) -> dict[str, Any]:
    """Returns what a result of one of albumentations's fixed transforms depends on."""
    with scratch.paused():
        attributes = dict(vars(step))
    ignored = "params", "seed", "py_random", "random_generator"
    return {n: v for n, v in attributes.items() if not n.startswith("_") and n not in ignored}
