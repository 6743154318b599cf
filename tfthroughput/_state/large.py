"""Checks large values without reading them on every iteration.

- A large array is hashed once. NumPy's write-warning flag then serves as a dirty bit, backed by a
  sample of its bytes, and a worker holds it read-only while a payload runs.
- A long list of immutable items is unchanged while it points at the same objects, and a long dict
  while CPython's version tag on it stays the same.
- `watched` has the forms that make longer containers, and those of mutable items, cheap to check.
"""

import collections
import ctypes
import functools
import marshal
import pathlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Set
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_128_digest

from tfthroughput._util.log import logger, tolerating

LARGE_BYTES = 1 << 20
LONG = 200
ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})
_SAMPLES, _VERY_LARGE_BYTES, _MOST_KEPT = 256, 64 << 20, 64
_WRITABLE_BIT, _DIRTY_BIT = 1 << 10, 1 << 31


def root_array(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory that `array` looks at."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_writable_map(array: np.ndarray) -> bool:
    """Says whether an array lies in a file that was mapped for writing."""
    return isinstance(root := root_array(array), np.memmap) and root.mode in ("r+", "w+")


def offset_in(root: np.ndarray, array: np.ndarray) -> int:
    return 0 if array is root else array.ctypes.data - root.ctypes.data


def span_of(array: np.ndarray) -> tuple[int, int]:
    """Where an array's first byte lies in its root, and where its last one ends."""
    start, steps = offset_in(root_array(array), array), np.subtract(array.shape, 1) * array.strides
    return start + int(steps[steps < 0].sum()), start + int(steps[steps > 0].sum()) + array.itemsize


def is_dense(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or array.flags.f_contiguous


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array; a view where that is possible."""
    if array.dtype.hasobject:
        return np.frombuffer(array.tobytes(), np.uint8)
    return np.asarray(array).ravel(order="K").view(np.uint8)


def sample_digest(array: np.ndarray) -> bytes:
    """A digest of evenly spread pieces: it shows a shuffle or a change to the whole."""
    data = raw_bytes(array)
    stride = max(8, len(data) // _SAMPLES // 8 * 8)
    rows = len(data) // stride
    return xxh3_128_digest(data[: rows * stride].reshape(rows, stride)[:, :8].tobytes())


def all_atoms(items: Iterable[object]) -> bool:
    return ATOMS.issuperset(map(type, items))


def atoms_digest(items: object) -> bytes:
    return xxh3_128_digest(marshal.dumps(items, 2))  # type: ignore[arg-type]


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in ATOMS or isinstance(value, np.number | np.str_ | pathlib.PurePath)


def ignore_own_warnings() -> None:
    """Silences the warnings that looking at a source's objects sets off."""
    warnings.filterwarnings("ignore", "Numpy has detected that you", DeprecationWarning)
    warnings.filterwarnings("ignore", "future versions will not create a writeable")
    warnings.filterwarnings("ignore", "Pickle, copy, and deepcopy support", DeprecationWarning)


class Digests:
    """Digests of large values, kept for as long as the values are seen to be unchanged.

    Attributes:
        is_hasty: Takes a very large array that is not marked as written to be as it last was. A
            worker sets this for the look before its payload: the look after it is thorough, and
            that too must match the leader's.
    """

    _kept: ClassVar[dict[Any, Any]] = {}  # Workers inherit the fork server's.

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[weakref.ref[np.ndarray], bytes, bytes]] = {}
        self.is_hasty = False
        ignore_own_warnings()

    def array(self, array: np.ndarray, known: bytes | None = None) -> bytes:
        """The digest of a dense root array. `known` spares reading it the first time."""
        reference, old_sample, digest = self._arrays.get(id(array), (None, b"", b""))
        is_known = reference is not None and reference() is array
        is_clean = is_known and (is_armed(array) or not is_writable(array))
        if is_clean and self.is_hasty and array.nbytes > _VERY_LARGE_BYTES:
            return digest
        sample = sample_digest(array)
        if not (is_clean and sample == old_sample):
            digest = known or xxh3_128_digest(raw_bytes(array))  # type: ignore[arg-type]
            self._arrays = {
                key: entry for key, entry in self._arrays.items() if entry[0]() is not None
            }
            self._arrays[id(array)] = weakref.ref(array), sample, digest
            arm(array)
        return digest

    def distrust(self) -> None:
        """Has every large array read again. Some writes, such as a shuffle's, leave no mark."""
        self._arrays.clear()

    def kept(self, stamp: object, read: Callable[[], tuple[object, Any]]) -> Any:
        """Returns the digest for a stamp. `read` gives what the stamp refers to, and the digest."""
        kept = self._kept
        entry = kept[stamp] = kept.pop(stamp, None) or read()
        if len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]
        return entry[1]

    def fixed(self, value: Any, digest: Callable[[Any], Any], version: object = None) -> Any:
        """Returns `digest(value)` for a value that is unchanged while `version` is."""
        return self.kept((id(value), version), lambda: (value, digest(value)))

    def items(self, items: Any) -> bytes | None:
        """Returns the digest of a long container of immutable things; None if some are not."""
        if isinstance(items, tuple | frozenset):
            return self.fixed(items, _contents_digest)
        if (version := version_of(items)) is not None:
            return self.fixed(items, _contents_digest, version)

        def read() -> tuple[object, bytes | None]:
            # The copy keeps the items alive, so that an equal address means the same item.
            return _flat(items), _contents_digest(items)

        return self.kept((type(items), _pointer_digest(items)), read)


digests: Digests | None = None  # Set in worker processes only.


def version_of(container: Any) -> object:
    """Returns what changes whenever a container does, if there is such a thing."""
    if isinstance(container, dict):
        return None if isinstance(container, collections.OrderedDict) else dict_version(container)
    return getattr(container, "version", None)


def _flat(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *dict.values(container)]
    return container.ravel().tolist() if isinstance(container, np.ndarray) else list(container)


def _contents_digest(container: Any) -> bytes | None:
    is_set = isinstance(container, set | frozenset)
    return immutables_digest(sorted(container, key=repr) if is_set else _flat(container))


def all_immutable(container: Any) -> bool:
    parts = (container, container.values()) if isinstance(container, dict) else (container,)
    return all(all_atoms(part) or all(map(is_immutable, part)) for part in parts)


def immutables_digest(items: list[Any]) -> bytes | None:
    if all_atoms(items):
        return atoms_digest(items)
    if not all(map(is_immutable, items)):
        return None
    return xxh3_128_digest(repr(items).encode(errors="backslashreplace"))


# Making such a view calls every audit hook.
_number_at = functools.lru_cache(maxsize=1024)(ctypes.c_uint64.from_address)


def version_tag(mapping: dict[Any, Any]) -> ctypes.c_uint64:
    """Returns a live view, if `has_dict_versions`. Use it only while the dict is known to live.

    CPython up to 3.13 keeps the tag after the object's header and its length.
    """
    return _number_at(id(mapping) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))


@functools.cache
def has_dict_versions() -> bool:
    """Tells whether every kind of write to a dict gives it a new version tag."""
    mapping, tags = {"a": 0, "b": 0}, set()
    writes: list[Callable[[Any], Any]] = [
        len,
        lambda d: d.__setitem__("a", 2),
        lambda d: d.setdefault("c", 3),
        lambda d: d.popitem(),
        lambda d: d.update(a=1),
        lambda d: d.pop("b"),
        lambda d: d.clear(),
    ]
    for write in writes if sys.implementation.name == "cpython" else ():
        write(mapping)
        tags.add(version_tag(mapping).value)
    return len(tags) == len(writes)


def dict_version(mapping: dict[Any, Any]) -> int | None:
    """Returns a number that changes with each write to a dict; None if this Python keeps none."""
    return version_tag(mapping).value if has_dict_versions() else None


@functools.cache
def _has_write_mark() -> bool:
    """Whether NumPy's private write-warning flag still works as a dirty bit."""
    writes: list[Callable[[np.ndarray], Any]] = [
        lambda array: array.__setitem__(0, 1),
        lambda array: array[1:].fill(1),
        lambda array: np.add(array, 1, out=array),
    ]
    with tolerating("mark an array", AttributeError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        marks = []
        for write in writes:
            array: Any = np.zeros(4)
            array.flags._warn_on_write = True
            before = array.flags.num & (_DIRTY_BIT | _WRITABLE_BIT)
            write(array)
            marks.append((before, array.flags.num & _DIRTY_BIT))
        return marks == [(_DIRTY_BIT | _WRITABLE_BIT, 0)] * len(writes)
    return False


def is_armed(array: np.ndarray) -> bool:
    return _has_write_mark() and bool(array.flags.num & _DIRTY_BIT)


def is_writable(array: np.ndarray) -> bool:
    """`flags.writeable`, which itself warns once an array is armed."""
    return bool(array.flags.num & _WRITABLE_BIT) if _has_write_mark() else array.flags.writeable


def arm(array: np.ndarray) -> None:
    """Sets the flag that NumPy clears at the first write. Without it, every look is a full hash."""
    if _has_write_mark() and is_writable(array):
        array.flags._warn_on_write = True  # type: ignore[attr-defined]


def disarm(array: np.ndarray) -> None:
    """Clears that flag, with which an array's pickle would be that of a read-only one."""
    if is_armed(array):
        array.flags.writeable = True


def distrust_after(names: Set[str]) -> None:
    """Has large arrays read again after code that may call a ufunc's `at`, as in `np.add.at`.

    That leaves no mark, and writes to a read-only array too.
    """
    if digests and "at" in names and any(isinstance(vars(np).get(n), np.ufunc) for n in names):
        digests.distrust()


class Freezer:
    """Makes arrays read-only, or writable again, and keeps their dirty bits through that."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self._clean: list[np.ndarray] = []
        self._is_frozen = True

    def add(self, arrays: Iterable[np.ndarray]) -> bool:
        """Takes on the writable ones, with their roots. Returns whether there are any."""
        writable = filter(is_writable, arrays)
        self._arrays |= {id(a): a for array in writable for a in (root_array(array), array)}
        self(self._is_frozen)
        return bool(self._arrays)

    def __call__(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._clean += [array for array in self._arrays.values() if is_armed(array)]
        for array in self._arrays.values():
            array.flags.writeable = not is_frozen
        while self._clean and not is_frozen:
            arm(self._clean.pop())


def _list_fields(items: list[Any]) -> Any:
    """A CPython list ends with its length, the address of its items, and their capacity."""
    fields = ctypes.c_size_t * 3
    return fields.from_address(id(items) + list.__basicsize__ - ctypes.sizeof(fields))


def _pointers(items: list[Any]) -> Any:
    return (ctypes.c_size_t * len(items)).from_address(_list_fields(items)[1])


@functools.cache
def _can_read_pointers() -> bool:
    """Whether lists are laid out as expected. No address is followed until that is plain."""
    items = [object()] * 3 + [object()] * 4
    works = sys.implementation.name == "cpython" and (
        _list_fields(items)[::2] == [7, 7] and list(_pointers(items)) == list(map(id, items))
    )
    if not works:
        logger.info("Lists have an unknown layout, and are read the slow way")
    return works


def _pointer_digest(items: Any) -> bytes:
    if isinstance(items, np.ndarray):
        return xxh3_128_digest(items.tobytes())
    flat = items if type(items) is list else _flat(items)
    if _can_read_pointers():
        return xxh3_128_digest(_pointers(flat))
    return xxh3_128_digest(np.fromiter(map(id, flat), np.uintp, len(flat)).tobytes())
