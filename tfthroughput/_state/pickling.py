"""Pickles a source so that its copy behaves as the original does.

Beyond what cloudpickle does, this keeps what is shared, shared: closure cells, module globals, and
the memory behind views. It copies locks, unstarted generators and files open for reading, and
refuses whatever something else in the process may go on changing.
"""

import builtins
import functools
import importlib
import io
import marshal
import os
import pickle
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np

from tfthroughput._core.opaque import is_in_its_module
from tfthroughput._core.seeding import SHARED, reduce_foreign
from tfthroughput._rewrite.text import CodeKey, patched
from tfthroughput._state import flags, handles, hdf5, large, memos, watched
from tfthroughput._state.generators import call_of, is_unstarted, reduce_flow_index
from tfthroughput._state.itertools_state import reduce_itertool
from tfthroughput._state.kinds import (
    LOCKS,
    LeftBehind,
    contents_of,
    is_dispatcher,
    is_standard_stream,
    is_trainable,
    package_of,
)
from tfthroughput._state.outside import decoding_of, open_binary, open_text
from tfthroughput._state.walk import Walk, result_fingerprint
from tfthroughput._util.usercode import is_library, is_users_function

# The rewritten code that functions and generators get as they are unpickled.
patches: dict[CodeKey, types.CodeType] = {}

_MAKE_IT_ANEW = "Make that generator anew, and wrap the source before anything reads from it."
_LIVE = (queue.Queue, queue.SimpleQueue, threading.Thread, threading.Event, threading.Semaphore)
_MODULE_DETAILS = ("__name__", "__package__", "__file__", "__path__")


class Uncopyable(Exception):
    """The source holds something that must stay in this process.

    Attributes:
        fix: The user's remedy, if it is particular to that thing.
    """

    def __init__(self, what: str, fix: str | None = None) -> None:
        super().__init__(what)
        self.fix = fix

    @property
    def why(self) -> str:
        """The reason to give for staying."""
        return f"{self}, so it cannot be copied to a worker"


@functools.lru_cache(maxsize=1024)
def _is_findable(package: str, file: str | None, search_path: tuple[str, ...]) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    specs = (finder.find_spec(package, None) for finder in finders)
    spec = next(filter(None, specs), None)
    return spec is not None and (file is None or spec.origin == file)


def is_importable(name: str | None) -> bool:
    """Whether another process would get this very module by importing its name."""
    if name is None or name not in sys.modules or name in ("__main__", "__mp_main__"):
        return False
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return is_library(name) or _is_findable(package, file, tuple(sys.path))


def is_at_home(value: Any) -> bool:
    """Whether a function or class can be had by importing its module."""
    is_patch = is_library(value.__module__) and is_users_function(value)
    return is_importable(value.__module__) and is_in_its_module(value) and not is_patch


def refuse_if_live(value: object) -> None:
    if is_trainable(value) or isinstance(value, _LIVE) or package_of(value) == "multiprocessing":
        raise Uncopyable(f"a {type(value).__name__}")


class Namespace:
    """Stands for the globals of a module while they are pickled."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.module(),)

    def module(self) -> types.ModuleType:
        module = sys.modules.get(self.namespace.get("__name__", ""))
        if module is None or vars(module) is not self.namespace:
            module = types.ModuleType("")
            vars(module).update({k: v for k, v in self.namespace.items() if k in _MODULE_DETAILS})
        return module


class _Watch:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.value, list):
            return watched.WatchedList, (), None, iter(self.value)
        return watched.WatchedDict, (), None, None, iter(self.value.items())


class SourcePickler(cloudpickle.Pickler):
    """Pickles one source.

    Args:
        file: Where the pickle goes.
        walk: What the source holds, and the names in its code.
        share: Stores a large array elsewhere, and returns the reduction that fetches it.

    Attributes:
        modules: The modules that unpickling will import, and their files.
        definitions: The functions and classes that were pickled by value.
        elsewhere: For the `id` of each object that is sent another way, its position there.
        has_elsewhere: Whether those will have been loaded by the time that this is.
        met: The `id` of each function, instance and container that was pickled.
    """

    def __init__(
        self, file: Any, walk: Walk | None = None, share: Callable[[np.ndarray], Any] | None = None
    ) -> None:
        super().__init__(file, protocol=5)
        self._walk, self._share = walk, share
        self._stand_ins: dict[int, Any] = {}
        self._names: dict[str, bytes] = {}
        self.modules: dict[str, str | None] = {}
        self.definitions: list[Any] = []
        self.met: set[int] = set()
        self.context: list[Any] = []  # Without a walk: where to look for a handle's parent.
        self.elsewhere: dict[int, int] = {}
        self.has_elsewhere = True
        self._by_value: list[types.ModuleType] = []

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        finally:
            while self._by_value:
                cloudpickle.unregister_pickle_by_value(self._by_value.pop())

    @property
    def strings(self) -> frozenset[str]:
        """The strings that were pickled and that look like names."""
        return frozenset(self._names)

    def namespace(self, namespace: dict[str, Any]) -> Namespace:
        return self._stand_ins.setdefault(id(namespace), Namespace(namespace))

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self.elsewhere:
            if not self.has_elsewhere:
                raise Uncopyable("a long list of objects whose own class refers to it")
            return self.elsewhere[id(value)]
        if type(value) is str and value.isidentifier():  # Old code tests `mode is "train"`.
            return self._names.setdefault(value, value.encode())
        if type(value) in (list, dict, set, bytearray):
            self.met.add(id(value))
            if len(value) >= large.LONG and id(value) not in self._stand_ins:
                watch = _Watch(value) if watched.is_worth_watching(value) else None
                if watch:
                    self._stand_ins[id(value)] = watch
            stand_in = self._stand_ins.get(id(value))
            return stand_in if isinstance(stand_in, _Watch) else None
        return None

    def reducer_override(self, value: Any) -> Any:
        self.met.add(id(value))
        if value is os.environ:
            return getattr, (os, "environ")
        if flags.is_flags(value):
            return flags.reduce_flags(value, self._walk.names if self._walk else ())
        if recipe := reduce_foreign(value):
            self._needs(type(value).__module__)
            return recipe
        if handles.is_handle(value):
            return self._handle(value)
        if is_dispatcher(value) and not is_library(value.__module__):
            return (
                functools.singledispatch,
                (value.__wrapped__,),
                {**value.registry},
                None,
                None,
                _register,
            )
        if isinstance(value, types.FunctionType | type):
            return self._definition(value)
        if isinstance(value, types.BuiltinFunctionType | np.ufunc) and (home := _home_of(value)):
            return getattr, (home, value.__name__)
        if isinstance(value, types.CodeType):
            return reduce_code(value)
        if isinstance(value, types.ModuleType):
            name = value.__name__
            is_listed = self._needs(name) and sys.modules[name] is value
            if is_listed or is_library(name):  # `tensorflow.keras` is a stand-in that loads lazily.
                return importlib.import_module, (name,)
            details = {k: v for k, v in vars(value).items() if k in _MODULE_DETAILS}
            names = [n for n, m in list(sys.modules.items()) if m is value and "__" not in n]
            return _module, (details, names)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, types.GeneratorType):
            if recipe := reduce_flow_index(value):
                return recipe
            if not is_unstarted(value):
                raise Uncopyable("a generator that has started", _MAKE_IT_ANEW)
            return _start, (call_of(value),)
        if isinstance(value, LOCKS):
            return (_lock if isinstance(value, LOCKS[0]) else threading.RLock), ()
        is_in_memory = isinstance(value, io.BytesIO | io.StringIO) and not value.closed
        if isinstance(value, io.IOBase) and not is_in_memory:
            return _reduce_file(value)
        if any(value is generator for generator in SHARED):
            return _shared_generator, (SHARED.index(value),)
        if type(value) is memos.MEMO:
            return self._memo(value)
        if recipe := hdf5.reduce(value):
            self._needs(package_of(value))
            return recipe
        if self._walk and id(value) in self._walk.unused and id(value) not in self._walk.numbers:
            return LeftBehind, ()
        if package_of(value) == "_cffi_backend" and (home := _compiled_module_of(value)):
            return getattr, (home, "ffi")
        refuse_if_live(value)
        return reduce_itertool(value) or NotImplemented

    def _memo(self, memo: Any) -> Any:
        if not memos.is_users_memo(memo):
            self._needs(memo.__module__)
            return NotImplemented
        function, version = memo.__wrapped__, None
        # A method's memo is keyed on its object, which is a new one in each epoch.
        if getattr(getattr(function, "__code__", None), "co_varnames", ())[:1] != ("self",):
            reach = Walk({"": function}, depth="sample", reads_random=False)
            clears = [memos.record_of(inner).clears for inner in reach.memos]
            version = reach.digest, hash(frozenset(reach.codes)), clears
        return memos.reduce(memo, version, result_fingerprint)

    def _handle(self, handle: Any) -> Any:
        walk = self._walk
        if walk and handles.may_write(handle, walk.names, walk.strings):
            raise Uncopyable("a handle that its code may write through")
        self._needs(type(handle).__module__)
        try:
            return handles.reduce(handle, walk.objects if walk else self.context)
        except handles.NotReopenable as error:
            raise Uncopyable(str(error)) from None

    def _needs(self, module: str) -> bool:
        if is_importable(module):
            self.modules[module] = getattr(sys.modules[module], "__file__", None)
        return module in self.modules

    def _definition(self, value: Any) -> Any:
        if is_at_home(value):
            self._needs(value.__module__)
            return NotImplemented
        if isinstance(value, type):
            if is_library(value.__module__):
                return super().reducer_override(value)
            module = sys.modules.get(value.__module__)
            is_named = module is not None and module.__name__ != "__main__"
            registered = cloudpickle.list_registry_pickle_by_value()
            if (
                is_named
                and not self._needs(value.__module__)
                and value.__module__ not in registered
            ):
                cloudpickle.register_pickle_by_value(module)
                self._by_value.append(module)  # type: ignore[arg-type]
            self.definitions.append(value)
            return super().reducer_override(value)
        self.definitions.append(value)
        cells = value.__closure__ or ()
        keep = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
        state = {name: getattr(value, name) for name in (*keep, "__kwdefaults__")} | vars(value)
        shell = value.__code__, self.namespace(value.__globals__), tuple(map(self._cell, cells))
        return _function, shell, (state, list(map(contents_of, cells))), None, None, _fill_function

    def _cell(self, cell: types.CellType) -> Any:
        return self._stand_ins.setdefault(id(cell), _Cell(cell))

    def _array(self, array: np.ndarray) -> Any:
        root = large.root_array(array)
        if isinstance(root, np.memmap) and root.filename:
            if root.mode == "c":
                raise Uncopyable("a copy-on-write memory map")
            if array is root:
                order = "CF"[not root.flags.c_contiguous]  # Two copies would both write to it.
                return np.memmap, (root.filename, root.dtype, "r", root.offset, root.shape, order)
        elif type(array) is not np.ndarray or array.dtype.hasobject or root.dtype.hasobject:
            return NotImplemented
        if array is not root and large.is_dense(root) and array.size:
            offset = large.offset_in(root, array)
            return view_of, (root, array.shape, array.dtype, offset, array.strides)
        large.disarm(array)
        is_large = array.nbytes >= large.LARGE_BYTES and large.is_dense(array)
        return (self._share(array) if self._share and is_large else None) or NotImplemented


class SourceUnpickler(pickle.Unpickler):
    elsewhere: list[Any]

    def persistent_load(self, value: Any) -> Any:
        if isinstance(value, int):
            return self.elsewhere[value]
        return sys.intern(value.decode()) if isinstance(value, bytes) else value


class _Cell:
    """Stands for a closure cell, which its functions fill once they exist."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_cell, ()


def reduce_code(code: types.CodeType) -> Any:
    """Keeps the file name, which some versions of cloudpickle drop."""
    return marshal.loads, (marshal.dumps(code),)


def view_of(root: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    view = np.ndarray(shape, dtype, root, offset, strides)
    if root.nbytes >= large.LARGE_BYTES:
        large.arm(root)  # Making the view counted as a write.
    return view


def _holders_of(value: Any, name: str) -> Iterator[types.ModuleType]:
    """Yields the loaded modules that have this very object under this name."""
    modules = (m for m in list(sys.modules.values()) if type(m) is types.ModuleType)
    return (module for module in modules if vars(module).get(name) is value)


def _compiled_module_of(ffi: Any) -> types.ModuleType | None:
    """Returns the extension module that cffi has made with this interface."""
    found = (module for module in _holders_of(ffi, "ffi") if "lib" in vars(module))
    return next((m for m in found if not str(vars(m).get("__file__")).endswith(".py")), None)


def _home_of(function: Any) -> types.ModuleType | None:
    """Returns the module of a compiled function that names none, as OpenCV's and SciPy's do not.

    `pickle` would take the first module that has imported it, which may be the main script.
    """
    if getattr(function, "__module__", None) or getattr(function, "__self__", None) is not None:
        return None
    return next(
        (m for m in _holders_of(function, function.__name__) if is_library(m.__name__)), None
    )


def _shared_generator(number: int) -> Any:
    return SHARED[number]


def _empty_cell() -> types.CellType:
    return types.CellType()


def _lock() -> Any:
    return threading.Lock()


def _start(call: Any) -> Any:
    return call()


def _module(details: dict[str, Any], names: list[str]) -> types.ModuleType:
    """Makes a module that cannot be imported, and lists it under the names that the script did."""
    module = types.ModuleType("")
    vars(module).update(details, __builtins__=builtins)
    sys.modules.update(dict.fromkeys(names, module))
    return module


def _function(code: types.CodeType, namespace: dict[str, Any], cells: Any) -> types.FunctionType:
    return types.FunctionType(patched(code, patches), namespace, closure=cells)


def _fill_function(function: types.FunctionType, state: Any) -> None:
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), contents, strict=True):
        if content:
            cell.cell_contents = content[0]


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _reduce_file(file: Any) -> Any:
    if is_standard_stream(file):
        return getattr, (sys, "stderr" if file in (sys.stderr, sys.__stderr__) else "stdout")
    if file.closed:
        return _closed_file, ()
    try:
        is_plain = type(getattr(file, "buffer", file)) in (
            io.BufferedReader,
            io.FileIO,
            handles.BinaryFile,
        )
        if (
            not is_plain
            or file.writable()
            or not os.path.samestat(os.stat(os.fspath(file.name)), os.fstat(file.fileno()))
        ):
            raise OSError
        decoding = decoding_of(file) if isinstance(file, io.TextIOWrapper) else None
        return _reopen, (os.path.abspath(file.name), decoding, file.tell())
    except (OSError, TypeError):
        raise Uncopyable("an open file that cannot be opened again where it is") from None


def _closed_file() -> io.BytesIO:
    with io.BytesIO() as file:
        return file


def _reopen(path: str, decoding: dict[str, Any] | None, offset: int) -> Any:
    if decoding:
        file: Any = open_text(path, **decoding)
    else:
        file = open_binary(path)
    file.seek(offset)
    return file
