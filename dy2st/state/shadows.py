"""Private copies of the caller's objects, on which a trace works.

The real objects are never written while tracing, so a failed trace has nothing to undo and no other
thread can meet a tracer. A shadow starts out holding `Unread` placeholders; reading one turns an
array into an input of the program and any other value into a guard.
"""

import builtins
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import (
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code, Source
from dy2st.host.numbers import PLAIN_TYPES
from dy2st.host.streams import STREAM_TYPES
from dy2st.state import libraries, provenance
from dy2st.state.adapters import NATIVE_METHODS, adapter_for
from dy2st.state.adapters.base import Adapter, Attribute
from dy2st.state.adapters.instances import (
    InstanceAdapter,
    has_default,
    instance_dict,
    is_spellable,
    keep_attributes_fast,
)
from dy2st.state.call_values import outside_number
from dy2st.state.held import HeldData
from dy2st.state.journal import Journal
from dy2st.state.lengths import HostSizes
from dy2st.state.numpy_inputs import numpy_shadow
from dy2st.state.reads import Reads, compares_by_value
from dy2st.values import operations
from dy2st.values.lazy import Lazy
from dy2st.values.plain import PLAIN, UNBOUND
from dy2st.values.protocol import Contents

MAX_READS = 300_000
ShadowFunction = Callable[["Shadows", FunctionType, Source], Any]
"""Gives the form that an outside function takes in a trace."""


@dataclass(eq=False)
class Origin:
    """What a shadow stands for."""

    shadow: Any
    real: Any
    source: Source
    initial: Contents
    keys_guarded: bool = False
    order_guarded: bool = False
    identity_matters: bool = False
    is_written: bool = False


@dataclass(eq=False)
class Input:
    """An outside array, and the tracer that stands for it."""

    source: Source
    tracer: Any
    real: Any


@dataclass(eq=False)
class Variable:
    """A global, or an attribute of a class: objects that cannot be copied get a cell per name."""

    cell: CellType
    initial: "Unread"
    holder: Any
    name: str


class Unread(Lazy):
    """A part of an outside object that the trace has not looked at, and so does not depend on."""

    __slots__ = ("key", "locate", "real", "shadows")

    def __init__(self, shadows: "Shadows", locate: Callable[[Any], Source], key: Any, real: Any):
        self.shadows, self.locate, self.key, self.real = shadows, locate, key, real

    def compute(self) -> Any:
        return self.shadows.of(self.real, self.locate(self.key))


class Shadows:
    """All outside values that one trace has met, and what it uses in their place."""

    def __init__(
        self,
        journal: Journal,
        new_input: Callable[[Any, int], Any],
        shadow_function: ShadowFunction,
        changing: Collection[str],
        lengths: HostSizes,
    ) -> None:
        self._lengths = lengths
        self.journal, self.reads = journal, Reads()
        self._new_input, self._shadow_function, self._changing = (
            new_input,
            shadow_function,
            changing,
        )
        self.inputs: dict[Source, Input] = {}
        self.origins: dict[int, Origin] = {}
        self.records: dict[int, Origin] = {}
        """The same for what cannot change, such as tuples, which get a shadow for each source."""
        self.variables: dict[tuple[int, str], Variable] = {}
        self.atoms: dict[int, tuple[Any, Source]] = {}
        self.unwrapped: set[int] = set()
        """Shadows of static objects, which can be called even if they only have `forward`."""
        self.libraries, self._settings_at_first = libraries.usable(), libraries.settings()
        self.callers_objects = [obj for library in self.libraries for obj in library.running()]
        """What the libraries had in force, and on their stacks, before the trace began."""
        self.in_any_order: dict[tuple[str, ...], list[object]] = {}
        """By their keys, the shadows of the dicts that are held to those but not to their order."""
        self.held = HeldData()
        self._by_real: dict[int, Origin] = {}

    def input(self, source: Source, real: Any) -> Any:
        if source not in self.inputs:
            tracer = self._new_input(jax.typeof(real), len(self.inputs))
            self.inputs[source] = Input(source, tracer, real)
        return self.inputs[source].tracer

    def _array(self, source: Source, real: Any) -> Any:
        return self._lengths.input(self, source, real)

    def of(self, real: Any, source: Source) -> Any:
        """What the trace uses in place of `real`, which later calls will find at `source`."""
        reads, cls = self.reads, type(real)
        if cls is Unread:  # A derivative rule can run after the trace that it closes over.
            return self.of(real.real, reads.attribute(source, "real"))
        if len(reads.steps) > MAX_READS:
            raise Refusal(Reason.TOO_LARGE, "the number of outside values that are read")
        if issubclass(cls, jax.core.Tracer) or (cls not in PLAIN and isinstance(real, jax.Array)):
            return self._array(source, real)
        is_changing = source.label in self._changing
        if cls in PLAIN_TYPES or (
            is_changing and (cls in (int, float) or issubclass(cls, np.number))
        ):
            return outside_number(self, real, source, is_changing)
        if known := self._by_real.get(id(real)):
            if known.source is not source:
                reads.guard(Code("{} is {}", source, known.source), source.label, Aspect.ALIAS)
            return known.shadow
        if issubclass(cls, provenance.Wrapper):
            reads.guard_type(source, cls)
            shadow = self.of(real.__wrapped__, reads.attribute(source, "__wrapped__"))
            self.unwrapped.add(id(shadow))
            return shadow
        if cls is FunctionType:
            return self._shadow_function(self, real, source)
        if issubclass(cls, np.ndarray):
            shadow = numpy_shadow(real, source, reads, self._array, self.of)
            return self.remember(shadow, real, source, shadow.parts())
        for library in map(provenance.library_of, cls.__mro__[:-1] if cls not in PLAIN else ()):
            self.meet(library)
            if library.is_untrackable(cls):
                raise Refusal(Reason.OPAQUE_OBJECT, f"{source.label}, {provenance.describe(real)},")
        keep_attributes_fast(real)
        if adapter := adapter_for(real):
            return self._composite(real, source, adapter)
        return self.atom(real, source)

    def meet(self, library: libraries.Library) -> None:
        """Guard its settings as they were when the trace began, before any `with` in it."""
        libraries.check_version(library)
        if known := self._settings_at_first.pop(library, None):
            label = f"a setting of {library.packages[0]}"
            self.reads.guard(Code("{}() == {}", *known), label, Aspect.VALUE)

    def atom(self, real: Any, source: Source) -> Any:
        owner = real.__self__ if type(real) in NATIVE_METHODS else None
        if isinstance(owner, np.ndarray):  # A stored `weights.dot`, say.
            self.reads.guard_type(source, type(real))
            self.reads.guard_value(self.reads.attribute(source, "__name__"), real.__name__)
            shadow = self.of(owner, self.reads.attribute(source, "__self__"))
            return operations.get_attribute(shadow, real.__name__)
        if type(real) is frozenset:
            self._check_keys(real, source)
        if type(real) in STREAM_TYPES:  # Any other random stream of its type will do as well.
            first = self.atoms.setdefault(id(real), (real, source))[1]
            self.reads.guard_type(source, type(real))
            if first is not source:
                self.reads.guard(Code("{} is {}", source, first), source.label, Aspect.ALIAS)
            return real
        self.reads.guard_value(source, real)
        if type(real) not in PLAIN:
            self.atoms.setdefault(id(real), (real, source))
            if provenance.library_of(type(real)).state_of(real) is not None:
                self.held.note(real, f"the data in {source.label}")
        return real

    def remember(self, shadow: Any, real: Any, source: Source, initial: Contents) -> Any:
        self.origins[id(shadow)] = self._by_real[id(real)] = Origin(shadow, real, source, initial)
        self.journal.register_outside(shadow)
        return shadow

    def _composite(self, real: Any, source: Source, adapter: Adapter) -> Any:
        reads, layout = self.reads, adapter.layout(real)
        if type(real) is not CellType:
            reads.guard_type(source, type(real))
        if isinstance(real, deque):
            reads.guard_value(reads.attribute(source, "maxlen"), real.maxlen)

        def locate(key: Any) -> Source:
            code = adapter.read_code(real, source, key)
            return reads.define(code, _label(source, real, key))

        contents = adapter.read(real)
        if isinstance(real, dict | set):
            self._check_keys([key for key in contents if type(key) is not Attribute], source)
        if not adapter.mutable:
            if code := adapter.keys_guard(real, source):
                reads.guard(code, source.label, Aspect.SIZE)
            parts = {key: self.of(value, locate(key)) for key, value in contents.items()}
            shadow = adapter.create(layout, parts)
            self.records[id(shadow)] = Origin(shadow, real, source, parts)
            return shadow
        initial = {key: Unread(self, locate, key, value) for key, value in contents.items()}
        tables = provenance.library_of(type(real)).option_tables(type(real))
        if tables is not None and isinstance(adapter, InstanceAdapter):
            initial |= self._settings(real, source, contents, locate, tables)
        if isinstance(real, BaseException):
            initial |= {k: initial[k].compute() for k in initial if type(k) is str}
        # A copy of a set keeps its order, which adding the same items one by one may not.
        shadow = real.copy() if type(real) is set else adapter.create(layout, initial)
        self.journal.register_copy(shadow)
        self.remember(shadow, real, source, adapter.read(shadow))
        if isinstance(real, BaseException):  # A field that is None has no key.
            self.guard_keys(shadow)
        return shadow

    def _settings(
        self,
        real: Any,
        source: Source,
        contents: Contents,
        locate: Callable[[Any], Source],
        tables: Collection[str],
    ) -> Contents:
        """Guard a library layer's dozen settings in one step, as it goes only by their values."""
        reads, attributes, settings = self.reads, instance_dict(real) or {}, {}
        names = [n for n, v in attributes.items() if Attribute(n) in contents and _is_setting(v)]
        if names[1:] and has_default(type(real), "__getattribute__"):
            reads.guard_attributes(source, {name: attributes[name] for name in names})
            settings = {Attribute(name): attributes[name] for name in names}
        for key, value in contents.items():
            is_table = type(value) is dict and id(value) not in self._by_real
            if is_table and key.name in tables and all(map(_is_setting, value.values())):
                place = locate(key)
                table = reads.shared(frozenset(value.items()), dict(value))
                reads.guard(Code("{} == {}", place.code, table), place.label, Aspect.VALUE)
                settings[key] = self.remember(dict(value), value, place, dict(value))
                self._leave_order_open(self.origins[id(settings[key])])
        return settings

    def _check_keys(self, keys: Collection[Any], source: Source) -> None:
        for key in keys:
            if isinstance(key, tuple):
                self._check_keys(key, source)
            elif type(key) not in PLAIN and (adapter_for(key) or type(key) is FunctionType):
                raise Refusal(Reason.OPAQUE_OBJECT, f"{source.label}, whose keys are objects,")

    def guard_keys(self, shadow: Any, in_any_order: bool = False) -> None:
        """The trace depends on which keys an object has: its length, say, or their order."""
        for original in self.journal.behind(shadow):
            self.guard_keys(original, in_any_order)
        origin = self.origins.get(id(self.journal.owners.get(id(shadow), shadow)))
        if not origin or origin.order_guarded or (in_any_order and origin.keys_guarded):
            return
        real, source = origin.real, origin.source
        if in_any_order and type(real) is dict and len(real) > 1 and {*map(type, real)} == {str}:
            keys = self.reads.shared((dict, *real), frozenset(real))
            self.reads.guard(Code("{}.keys() == {}", source, keys), source.label, Aspect.SIZE)
            self._leave_order_open(origin)
        elif adapter := adapter_for(real):
            origin.keys_guarded = origin.order_guarded = True
            if type(real) is not FunctionType and (code := adapter.keys_guard(real, source)):
                self.reads.guard(code, source.label, Aspect.SIZE)

    def _leave_order_open(self, origin: Origin) -> None:
        origin.keys_guarded = True
        self.in_any_order.setdefault(tuple(origin.real), []).append(origin.shadow)

    def guard_absent(self, shadow: Any, name: str) -> None:
        for original in self.journal.behind(shadow):
            self.guard_absent(original, name)
        origin = self.origins.get(id(shadow))
        adapter = adapter_for(shadow)
        if (
            origin
            and isinstance(adapter, InstanceAdapter)
            and Attribute(name) not in origin.initial
        ):
            code = adapter.absence_guard(origin.real, origin.source, name)
            if code:
                self.reads.guard(code, origin.source.label, Aspect.SIZE)

    def observe_identity(self, shadow: Any) -> None:
        self.journal.need_original(shadow)
        if origin := self.origins.get(id(shadow)):
            origin.identity_matters = True

    def variable(self, holder: Any, name: str) -> CellType:
        """The cell for one name in a module's globals (a dict) or in a class."""
        if (id(holder), name) not in self.variables:
            names = holder if type(holder) is dict else vars(holder)
            prefix = "" if type(holder) is dict else holder.__name__ + "."

            def locate(is_present: bool) -> Source:
                template = "{}[{}]" if is_present else "{}.get({}, {})"
                missing = () if is_present else (UNBOUND,)
                source = self.reads.define(Code(template, names, name, *missing), prefix + name)
                is_code = real is UNBOUND or type(real) in (FunctionType, ModuleType)
                home = names if names is holder else {"__name__": holder.__module__}
                if is_code and provenance.is_steady_library(home):
                    self.reads.steady.add(source)
                return source

            real = names.get(name, UNBOUND)
            real = real.original if isinstance(real, Patch) else real
            initial = Unread(self, locate, name in names, real)
            variable = Variable(CellType(initial), initial, holder, name)
            self.variables[id(holder), name] = variable
            self.journal.register_outside(variable.cell)
        return self.variables[id(holder), name].cell

    def is_outside(self, value: Any) -> bool:
        return id(value) in self.origins or id(value) in self.atoms


class Patch:
    """A base for what temporarily stands in a class for its attribute `original`."""

    original: Any


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    if type(value) is FunctionType:
        return not provenance.is_users(value) and "<locals>" not in value.__qualname__
    is_value = compares_by_value(value) and not adapter_for(value) and not callable(value)
    return value is None or isinstance(value, bool | type) or is_value


def _label(source: Source, real: Any, key: Any) -> str:
    if isinstance(real, CellType | MethodType | staticmethod | classmethod | property):
        return source.label
    if type(key) is Attribute and str(key.name).isdecimal():  # As some lists of layers keep them.
        return f"{source.label}[{key.name}]"
    if type(key) is Attribute:
        return f"{source.label}.{key.name}" if is_spellable(key.name) else source.label
    return f"{source.label}[{key!r}]" if type(key) in PLAIN else f"{source.label}[...]"


def builtins_of(namespace: dict[str, Any]) -> dict[str, Any]:
    found = namespace.get("__builtins__", builtins)
    return vars(found) if isinstance(found, ModuleType) else found
