"""What a trace read from outside, as steps of straight-line code that a later call repeats."""

import enum
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from dy2st.state.provenance import is_users
from dy2st.state.stand_ins import PLAIN, Marker


@dataclass(frozen=True, eq=False)
class Source:
    """A variable of the generated code."""

    name: str
    code: str
    label: str
    """How the user would spell it."""


class Aspect(enum.Enum):
    """What a guard checks. Each value completes "<label> ..." for when it fails."""

    TYPE = "has another type"
    NUMBER = "is another number"
    VALUE = "has another value"
    SIZE = "has other items"
    SHAPE = "has another shape or dtype"
    MISSING = "is gone"
    ALIAS = "is shared in another way"


@dataclass(frozen=True, eq=False)
class Guard:
    code: str
    label: str
    aspect: Aspect


class Reads:
    def __init__(self) -> None:
        self.steps: dict[str, Source | Guard] = {}
        self.constants: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._shared: dict[Hashable, Any] = {}

    def quote(self, value: Any) -> str:
        """A name for a constant. The user's text never becomes code."""
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return f"({value})" if value and value < 0 else repr(value)
        key: Any = value if type(value) is str else id(value)
        if hasattr(type(value), "__self__") and callable(value):  # Made anew on each access.
            key = (id(value.__self__), value.__name__, id(getattr(value, "__func__", None)))
        if key not in self._names:
            self._names[key] = f"c{len(self.constants)}"
            self.constants[self._names[key]] = value
        return self._names[key]

    def quote_shared(self, key: Hashable, value: Any) -> str:
        """One constant for all values of this key, which keeps a large model's guards in cache."""
        return self.quote(self._shared.setdefault(key, value))

    def _identity(self, value: Any) -> str:
        """What follows `is`, for an object that the cache must not keep alive."""
        if isinstance(value, type | ModuleType | BuiltinFunctionType | enum.Enum):
            return self.quote(value)
        try:
            return f"{self.quote(weakref.ref(value))}() is not None"
        except TypeError:
            return self.quote(value)

    def define(self, code: str, label: str) -> Source:
        step = self.steps.setdefault(code, Source(f"v{len(self.steps)}", code, label))
        assert isinstance(step, Source)
        return step

    def attribute(self, source: Source, name: str) -> Source:
        """For names that dy2st itself chooses."""
        return self.define(f"{source.name}.{name}", source.label)

    def guard(self, code: str, label: str, aspect: Aspect) -> None:
        self.steps.setdefault("?" + code, Guard(code, label, aspect))

    def guard_type(self, source: Source, cls: type) -> None:
        self.guard(f"type({source.name}) is {self.quote(cls)}", source.label, Aspect.TYPE)

    def guard_identity(self, source: Source, value: Any) -> None:
        self.guard(f"{source.name} is {self._identity(value)}", source.label, Aspect.VALUE)

    def guard_value(self, source: Source, value: Any) -> None:
        """Hold a value without parts to what it is now."""
        name, cls = source.name, type(value)
        if not compares_by_value(value):
            return self.guard_identity(source, value)
        if cls not in PLAIN and not isinstance(value, np.generic):  # Its `==` may be slow.
            same = self.quote(value)
            code = f"{name} is {same} or type({name}) is {self.quote(cls)} and {name} == {same}"
            return self.guard(code, source.label, Aspect.VALUE)
        self.guard_type(source, cls)
        is_float = isinstance(value, float | complex | np.inexact)
        if is_float and (value == 0 or value != value):  # `==` is blind to -0.0 and to NaN.
            code = f"repr({name}) == {self.quote(repr(value))}"
        else:
            code = f"{name} == {self.quote(value)}"
        is_number = is_float or isinstance(value, int | np.integer)
        self.guard(code, source.label, Aspect.NUMBER if is_number else Aspect.VALUE)


def compares_by_value(value: Any) -> bool:
    cls: Any = type(value)
    if value is None or isinstance(value, bool | type | Marker | enum.Enum | np.void):
        return False
    if cls in PLAIN or isinstance(value, np.generic):
        return True
    if isinstance(value, MappingProxyType | memoryview):  # Hashable views of what can change.
        return False
    return cls.__eq__ is not object.__eq__ and cls.__hash__ is not None and not is_users(cls)
