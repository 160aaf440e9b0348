"""Recording what a trace read from outside, as steps that each later call repeats."""

import contextlib
import enum
import operator
import weakref
from collections.abc import Hashable
from types import BuiltinFunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from dy2st.host.expressions import Aspect, Code, Constant, Guard, Source, Step
from dy2st.state.equality import are_interchangeable
from dy2st.state.provenance import is_users, library_of
from dy2st.values.plain import PLAIN, Marker

_LOOSELY_EQUAL = (range, np.datetime64, np.timedelta64)
"""A minute equals 60 seconds, and `range(0, 3, 2)` equals `range(0, 4, 2)`."""


class Reads:
    """The reads and guards of one trace, in order. The same step is recorded only once."""

    def __init__(self) -> None:
        self.steps: dict[Hashable, Step] = {}
        self.of_known_type: set[Source] = set()
        self.steady: set[Source] = set()
        """A library's own functions and modules, by the names that its own code has for them."""
        self._shared: dict[Hashable, object] = {}

    def shared(self, key: Hashable, value: object) -> Any:
        """One constant for all values of this key, which keeps a large model's guards in cache."""
        return self._shared.setdefault(key, value)

    def define(self, code: Code, label: str) -> Source:
        step = self.steps.setdefault(code.key, Source(f"v{len(self.steps)}", code, label))
        assert isinstance(step, Source)
        return step

    def attribute(self, source: Source, name: str) -> Source:
        """For names that dy2st itself chooses."""
        return self.define(Code("{}." + name, source), source.label)

    def guard(self, code: Code, label: str, aspect: Aspect) -> None:
        self.steps.setdefault((Guard, code.key), Guard(code, label, aspect))

    def guard_type(self, source: Source, cls: type) -> None:
        if source not in self.of_known_type:
            self.guard(Code("type({}) is {}", source, cls), source.label, Aspect.TYPE)

    def guard_identity(self, source: Source, value: object) -> None:
        if source in self.steady:
            return
        code = Code("{} is {}", source, value)
        if not isinstance(value, type | ModuleType | BuiltinFunctionType | enum.Enum | Marker):
            with contextlib.suppress(TypeError):  # If it can, the cache must not keep it alive.
                code = Code("{} is {}() is not None", source, weakref.ref(value))
        self.guard(code, source.label, Aspect.VALUE)

    def guard_attributes(self, source: Source, values: dict[str, Any]) -> None:
        """Hold many items of an object's `__dict__` to values that `==` can tell apart."""
        quick = {}
        for name, value in values.items():
            part = (
                None if type(value) in PLAIN else library_of(type(value)).compared_by(type(value))
            )
            if part is None or not hasattr(value, part):
                quick[name] = value
                continue
            template = f"{{0}}.__dict__[{{1}}] is {{2}} or {{0}}.__dict__[{{1}}].{part} == {{3}}"
            code = Code(template, source, name, value, getattr(value, part))
            self.guard(code, source.label, Aspect.VALUE)
        if quick:
            getter = self.shared(tuple(quick), operator.itemgetter(*quick))
            code = Code("{}({}.__dict__) == {}", getter, source, Constant(getter(quick)))
            self.guard(code, source.label, Aspect.VALUE)

    def guard_value(self, source: Source, value: Any) -> None:
        """Hold a value without parts to what it is now."""
        cls = type(value)
        if not compares_by_value(value):
            return self.guard_identity(source, value)
        is_exact = (cls in PLAIN or isinstance(value, np.generic)) and cls not in _LOOSELY_EQUAL
        if not is_exact:  # Its `==` may be slow.
            code = Code("{0} is {1} or {2}({0}, {1})", source, value, are_interchangeable)
            return self.guard(code, source.label, Aspect.VALUE)
        if cls is str:
            code = Code("{0} is {1} or type({0}) is str and {0} == {1}", source, value)
            return self.guard(code, source.label, Aspect.VALUE)
        self.guard_type(source, cls)
        is_float = isinstance(value, float | complex | np.inexact)
        if is_float and (value == 0 or value != value):  # `==` is blind to -0.0 and to NaN.
            code = Code("repr({}) == {}", source, repr(value))
        else:
            code = Code("{} == {}", source, value)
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
