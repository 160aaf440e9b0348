"""Data that a library holds by itself: in its globals, or in the closure of one of its functions.

Library code reads the real objects, so they get no shadows. They are noted before it runs, and
compared when the trace ends. If they stayed the same, each later call checks that they still are.
"""

import ast
import itertools
import operator
import pickle
import random
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CellType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code, calling
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.adapters.singletons import is_marker
from dy2st.state.provenance import is_users, library_of
from dy2st.state.reads import Reads
from dy2st.state.walk import reachable
from dy2st.values.lazy import same
from dy2st.values.plain import NUMBERS, PLAIN, UNBOUND
from dy2st.values.protocol import Contents, StandIn

_MAX_OBJECTS = 20_000


class HeldData:
    """All such data that one trace may have read."""

    def __init__(self) -> None:
        self._objects: dict[int, _Noted] = {}
        self._names: dict[tuple[int, str], _Name] = {}
        self.roots: dict[int, object] = {}
        """The globals of watched libraries, among which their stacks are."""

    def note(self, value: object, label: str) -> None:
        """Remember all that `value` leads to, as it is now."""
        pending, seen = [value], set()
        for obj in pending:
            if type(obj) in PLAIN or id(obj) in seen or id(obj) in self._objects:
                continue
            seen.add(id(obj))
            pending += (_parts(obj) or {}).values()
            if _can_change(obj):
                self._objects[id(obj)] = _Noted(obj, label)
            if len(self._objects) > _MAX_OBJECTS:
                raise Refusal(Reason.TOO_LARGE, f"the number of objects in {label}")

    def note_name(self, holder: Any, name: str, label: str) -> None:
        """The same for a name in a module's globals (a dict) or in a class."""
        if (id(holder), name) not in self._names:
            entry = self._names[id(holder), name] = _Name(holder, name, label)
            self.note(entry.value, label)
            self.roots[id(entry.value)] = entry.value

    def holds(self, obj: object) -> bool:
        return id(obj) in self._objects

    def holds_name(self, holder: object, name: str) -> bool:
        return (id(holder), name) in self._names

    def live_objects(self) -> Iterator[object]:
        """What can change among all that the roots lead to now, and has an adapter."""
        found = reachable(self.roots.values(), _parts)
        return (obj for obj in found if _can_change(obj) and adapter_for(obj))

    def bindings(self) -> list[object]:
        return [entry.now() for entry in self._names.values()]

    def changed(self) -> str | None:
        """The label of something that the library changed, other than by filling a cache."""
        for entry in self._names.values():
            if not _only_fills({0: entry.value}, {0: entry.now()}):
                return entry.label
        for noted in self._objects.values():
            if type(noted.obj) is not itertools.count and not _only_fills(
                noted.parts, _parts(noted.obj) or {}, type(noted.obj)
            ):
                return noted.label
        return None

    def counted(self) -> str | None:
        """The label of an `itertools.count` that has moved on, maybe only for serial numbers."""
        counters = [n for n in self._objects.values() if type(n.obj) is itertools.count]
        return next((noted.label for noted in counters if not noted.is_unchanged()), None)

    def restore(self) -> None:
        for entry in self._names.values():
            entry.restore()
        for noted in self._objects.values():
            noted.restore()

    def as_it_is_now(self) -> "HeldData":
        now = HeldData()
        for entry in self._names.values():
            now.note_name(entry.holder, entry.name, entry.label)
        for noted in self._objects.values():
            now.note(noted.obj, noted.label)
        return now

    def add_guards(self, reads: Reads) -> None:
        """For the data as it is now, with its caches filled."""
        for entry in self._names.values():
            code = Code("{}.get({}, {})", entry.names, entry.name, UNBOUND)
            reads.guard_value(reads.define(code, entry.label), entry.now())
        for noted in self.as_it_is_now()._objects.values():
            if test := noted.guard():
                reads.guard(test, noted.label, Aspect.VALUE)


class _Name:
    """One global or class attribute, and the value that it had."""

    def __init__(self, holder: Any, name: str, label: str) -> None:
        self.holder, self.name, self.label = holder, name, label
        self.names = holder if type(holder) is dict else vars(holder)
        self.value = self.now()
        self._text = repr(self.value) if type(self.value) is itertools.count else ""
        """A counter tells where it stands only so, and cannot be set back."""

    def now(self) -> object:
        return self.names.get(self.name, UNBOUND)

    def restore(self) -> None:
        if type(self.value) is itertools.count and repr(self.value) != self._text:
            self.value = itertools.count(*map(ast.literal_eval, self._text[6:-1].split(", ")))
        if self.now() is self.value:
            return
        if type(self.holder) is not dict:
            type.__setattr__(self.holder, self.name, self.value)
        elif self.value is UNBOUND:
            del self.holder[self.name]
        else:
            self.holder[self.name] = self.value


class _Noted:
    """One object, and the parts that it had."""

    def __init__(self, obj: Any, label: str) -> None:
        self.obj, self.label, self.parts = obj, label, _parts(obj) or {}
        self._class = type(obj)
        self._keys, self._values = list(self.parts), list(self.parts.values())

    def is_unchanged(self) -> bool:
        now = self.obj if type(self.obj) is dict else _parts(self.obj) or {}
        if list(now) != self._keys:
            return False
        values = now.values()
        return all(map(operator.is_, values, self._values)) or all(
            map(_alike, values, self._values)
        )

    def guard(self) -> Code | None:
        if type(self.obj) in (CellType, itertools.count):  # Only their library changes these.
            return None
        is_empty = type(self.obj) in (dict, list, set) and not self.obj
        return Code("not {}", self.obj) if is_empty else calling(self.is_unchanged)

    def restore(self) -> None:
        obj = self.obj
        if self.is_unchanged():
            return
        if isinstance(obj, np.ndarray):
            obj[...] = np.frombuffer(self.parts[0], obj.dtype).reshape(obj.shape)
        elif isinstance(obj, np.random.Generator):
            obj.bit_generator.state = pickle.loads(self.parts[0])
        elif type(obj) in _STREAMS:
            obj.__setstate__(pickle.loads(self.parts[0]))
        elif adapter := adapter_for(obj):
            adapter.write(obj, self.parts)
        elif library_of(self._class).has_open_objects:
            obj.__class__ = self._class  # A SciPy spline changes it.
            for name in (_parts(obj) or {}).keys() - self.parts.keys():
                object.__delattr__(obj, name)
            for name, part in self.parts.items():
                object.__setattr__(obj, name, part)


def _can_change(obj: object) -> bool:
    if isinstance(obj, np.ndarray):
        return not obj.dtype.hasobject
    adapter = None if isinstance(obj, (StandIn, FunctionType, *_CODE)) else adapter_for(obj)
    if adapter:
        return adapter.mutable
    return isinstance(obj, _WITHOUT_ADAPTER) or library_of(type(obj)).state_of(obj) is not None


_CODE = (jax.custom_jvp, jax.custom_vjp)
_STREAMS = (np.random.Generator, np.random.RandomState, random.Random)
_WITHOUT_ADAPTER = (threading.local, ContextVar, itertools.count, *_STREAMS)


def _parts(obj: Any) -> Contents | None:
    cls = type(obj)
    if cls is FunctionType:
        return dict(enumerate(obj.__closure__ or ())) if _is_made_by_a_library(obj) else None
    if issubclass(cls, threading.local):
        return {0: threading.local.__getattribute__(obj, "__dict__")}
    if is_marker(obj):
        return {0: instance_dict(obj)}
    if cls is ContextVar:
        return {0: obj.get(UNBOUND)}
    if issubclass(cls, np.ndarray):
        return None if obj.dtype.hasobject else {0: obj.tobytes()}
    if cls is itertools.count:
        return {0: repr(obj)}
    if cls in _STREAMS:  # As bytes, which compare quickly.
        state = obj.bit_generator.state if cls is np.random.Generator else obj.__getstate__()
        return {0: pickle.dumps(state)}
    adapter = None if issubclass(cls, (type, ModuleType, StandIn, *_CODE)) else adapter_for(obj)
    return adapter.read(obj) if adapter else library_of(cls).state_of(obj)


def _is_made_by_a_library(function: FunctionType) -> bool:
    """For the user, as an optimizer is. What decorates a library's own function is its code."""
    if not function.__closure__ or is_users(function):
        return False
    home = getattr(getattr(function, "__wrapped__", None), "__globals__", function.__globals__)
    return home.get(function.__name__) is not function or library_of(function).is_watched


def _alike(a: object, b: object) -> bool:
    return same(a, b) or (type(a) is type(b) and type(a) in (list, dict, set) and not a and not b)


def _only_fills(before: Contents, now: Contents, cls: type = dict) -> bool:
    """Whether all that is new takes an empty place, and is neither a count nor a tracer."""
    new = {k: v for k, v in now.items() if not _alike(v, before.get(k, UNBOUND))}
    if cls is CellType:  # `steps = float(steps)` leaves the same number for each later call.
        new = {k: v for k, v in new.items() if not _is_same_number(v, before[k])}
    if any(key not in now for key in before):
        return False
    if new and hasattr(cls, "append"):
        return False
    is_free = all(before.get(key) is None or before[key] is UNBOUND for key in new)
    return is_free and not any(type(v) in NUMBERS for v in new.values()) and _is_real(new.values())


def _is_same_number(a: object, b: object) -> bool:
    return all(isinstance(number, (*NUMBERS, np.number)) for number in (a, b)) and bool(a == b)


def _is_real(values: Iterable[object]) -> bool:
    found = reachable([value for value in values if type(value) not in PLAIN], _parts)
    return not any(isinstance(value, jax.core.Tracer | StandIn) for value in found)
