"""Has a worker's subclasses of containers pass for plain ones, as in `type(x) == list`."""

import reprlib
import sys
from typing import Any


class StandIn:
    """A container that takes the place of a plain one, and gives `plain` as its class."""

    __slots__ = ()
    plain: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.plain

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy of it is a plain one."""
        items: Any = self
        return (set, (list(items),)) if self.plain is set else (list, (), None, iter(items))


class DictStandIn(StandIn):
    """Takes the place of a `dict` or a `defaultdict`. All that is made from it is a plain one."""

    __slots__ = ()

    def _factory(self: Any) -> tuple[Any, ...]:
        return () if self.plain is dict else (self.default_factory,)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return self.plain, self._factory(), None, None, iter(self.items())

    def copy(self: Any) -> Any:
        return self.plain(*self._factory(), self.items())

    __copy__ = copy

    def fromkeys(self, *args: Any) -> Any:
        return self.plain.fromkeys(*args)

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    @reprlib.recursive_repr("{...}")
    def __repr__(self) -> str:
        return repr(self.copy())


class _ActsAsType(type):
    """Has its class act as the builtin `type`, but give the plain class of a `StandIn`."""

    def __new__(cls, name: str, bases: tuple[type, ...], space: Any, **kwargs: Any) -> Any:
        """A subclass is one of the builtin."""
        bases = tuple(type if base is PLAIN_TYPE else base for base in bases)
        return type(name, bases, space, **kwargs)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3:
            module = {"__module__": sys._getframe(1).f_globals.get("__name__")}
            return _ActsAsType(args[0], args[1], module | args[2], **kwargs)
        if issubclass(kind := type(*args, **kwargs), StandIn):
            return args[0].plain
        return cls if kind in (type, _ActsAsType) else kind  # So that `type(int) is type` holds.

    def __getattribute__(cls, name: str) -> Any:
        is_own = name in ("__module__", "__qualname__")  # It is pickled by these.
        return super().__getattribute__(name) if is_own else getattr(type, name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is type

    def __hash__(cls) -> int:
        return hash(type)

    def __repr__(cls) -> str:
        return repr(type)

    def __getitem__(cls, parameter: Any) -> Any:
        return type[parameter]

    def __or__(cls, other: Any) -> Any:
        return type | other

    def __ror__(cls, other: Any) -> Any:
        return other | type


# In a worker, this is `type` among the globals of the user's code.
PLAIN_TYPE: Any = type.__new__(_ActsAsType, "PLAIN_TYPE", (type,), {"__module__": __name__})
