"""Giving a trace the state that earlier calls left, and reading the state that it leaves."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
import numpy as np

from dy2st.errors import ConversionError
from dy2st.export import numbers
from dy2st.export.layouts import Again, Fixed, Holder, Layout, Leaf, Node, Outside, Part, Slot
from dy2st.export.weights import name_of
from dy2st.host.expressions import Code, Source
from dy2st.ir.sizes.size import is_bounded
from dy2st.staging.exits import Exit
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Attribute
from dy2st.state.adapters.callables import VALUE
from dy2st.state.journal import SPOILED
from dy2st.state.provenance import describe
from dy2st.state.shadows import Origin, Unread
from dy2st.values.choices import Choice
from dy2st.values.lazy import force, same
from dy2st.values.numpy_arrays import NumpyBuffer, NumpyView
from dy2st.values.plain import PLAIN
from dy2st.values.protocol import Contents, StandIn


@dataclass(frozen=True)
class Outcome:
    """The state after one way out of a call."""

    layout: Layout
    arrays: list[jax.Array]
    """One for each leaf."""


class Carried:
    """The state of one trace. `install` comes before the call, and `after` reads each exit."""

    def __init__(self, trace: Trace, layout: Layout, parameters: Collection[str]) -> None:
        """What the `parameters` lead to is the caller's, and no state."""
        self.trace, self.layout, self._parameters = trace, layout, parameters
        self._installed: list[object] = []
        self._made: list[object] = []

    def install(self, arrays: Sequence[jax.Array]) -> None:
        """`arrays` has a tracer for each leaf that the program takes."""
        shadows, given = self.trace.shadows, dict(zip(self.layout.taken, arrays, strict=True))
        for holder in self.layout.holders:
            if holder.variable is None:
                shadow = self._shadow(holder.place)
                initial = shadows.origins[id(shadow)].initial
            else:
                shadow, initial = shadows.variable(holder.place.real, holder.variable), {}
            parts = initial | {key: self._build(part, given) for key, part in holder.parts}
            self.trace.journal.restore(shadow, {key: parts[key] for key in holder.keys})
            self._installed.append(shadow)

    def _shadow(self, outside: Outside) -> Any:
        shadows = self.trace.shadows
        source = shadows.reads.define(Code("{}", outside.real), outside.label)
        return shadows.of(outside.real, source)

    def _build(self, part: Part, given: dict[int, jax.Array]) -> object:
        match part:
            case Fixed(value=value):
                return value
            case Outside():
                return self._shadow(part)
            case Again(number):
                return self._made[number]
            case Slot(index):
                leaf = self.layout.leaves[index]
                if leaf.pinned is not None:
                    return leaf.pinned.value
                array = given[index]
                return numbers.standing_for(leaf.number_type, array) if leaf.number_type else array
        adapter = part.adapter
        if not adapter.mutable:
            return adapter.create(part.layout, {k: self._build(p, given) for k, p in part.parts})
        self._made.append(made := adapter.create(part.layout, {}))
        self.trace.journal.register(made)
        self.trace.journal.register_copy(made)
        adapter.write(made, {key: self._build(inner, given) for key, inner in part.parts})
        return made

    def is_callers(self, source: Source) -> bool:
        return source.root().label in self._parameters

    def after(self, exit: Exit) -> Outcome:
        origins = self.trace.shadows.origins.values()
        if back := [o for o in origins if _outside(o) in self.layout.replaced]:
            what = "may or may not share its memory with another part of the state"
            raise _refusal(back[0].source.label, what)
        written = [obj for obj, _ in self.trace.root.start.saved.values()]
        reader = _Reader(self, exit)
        reader.read(self._installed + written)
        if reader.replaced - self.layout.replaced:  # Now it is known which holders are gone.
            reader = _Reader(self, exit, reader.replaced)
            reader.read(self._installed + written)
        layout = Layout(tuple(reader.holders), tuple(reader.leaves), frozenset(reader.replaced))
        return Outcome(layout, reader.arrays)


class _Reader:
    """Takes apart what one exit leaves in the outside objects."""

    def __init__(self, carried: Carried, exit: Exit, replaced: Collection[Outside] = ()) -> None:
        self._carried, self._trace, self._state = carried, carried.trace, exit.state
        self.holders: list[Holder] = []
        self.leaves: list[Leaf] = []
        self.arrays: list[jax.Array] = []
        self.replaced = {*replaced, *carried.layout.replaced}
        self._numbers: dict[int, int] = {}
        self._copied: set[int] = set()
        """The ids of the objects that something in the state is a copy of."""
        self._detached: list[object] = []

    def read(self, shadows: list[object]) -> None:
        outside = self._trace.shadows
        found: dict[int, tuple[Outside, str | None, object, Contents]] = {}
        variables = {id(variable.cell): variable for variable in outside.variables.values()}
        for shadow in shadows:
            if variable := variables.get(id(shadow)):
                place = Outside(id(variable.holder), variable.holder, variable.name)
                found[id(shadow)] = place, variable.name, shadow, {VALUE: variable.initial}
            elif (origin := self._origin(shadow)) and _outside(origin) not in self.replaced:
                found[id(shadow)] = _outside(origin), None, shadow, origin.initial
        for entry in sorted(found.values(), key=lambda e: (e[0].label, e[0].identity)):
            self._read_holder(*entry)

    def _read_holder(
        self, place: Outside, variable: str | None, shadow: object, initial: Contents
    ) -> None:
        contents = self._contents(shadow)
        if not same_contents(contents, initial):
            changed = {
                k: v for k, v in contents.items() if k not in initial or not same(v, initial[k])
            }
            if isinstance(shadow, list | deque):  # Equal items may only have moved along.
                changed = {k: v for k, v in contents.items() if k in changed or _is_number(v)}
            parts = self._parts(shadow, changed, place.label)
            self.holders.append(Holder(place, variable, tuple(contents), parts))

    def _origin(self, value: object) -> Origin | None:
        origin = self._trace.shadows.origins.get(id(value))
        return origin if origin and not self._carried.is_callers(origin.source) else None

    def _contents(self, obj: object) -> Contents:
        contents = self._trace.journal.read(obj, self._state)
        if SPOILED in contents:
            raise contents[SPOILED]
        return contents

    def _parts(
        self, obj: object, contents: Contents, label: str
    ) -> tuple[tuple[Hashable, Part], ...]:
        if any(
            isinstance(key, StandIn)
            or type(key) not in PLAIN | {tuple, Attribute}
            and adapter_for(key)
            for key in contents
        ):
            raise _refusal(label, "has keys that are objects or depend on arrays")
        if isinstance(obj, NumpyBuffer):
            return tuple((key, self._leaf(numbers.exact(a), label)) for key, a in contents.items())
        is_unnamed = isinstance(obj, StandIn)
        return tuple(
            (key, self._part(value, label if is_unnamed else _label(label, key)))
            for key, value in contents.items()
        )

    def _part(self, value: Any, label: str) -> Part:
        value = force(value)
        if number_type := numbers.type_of(value):
            pinned = None if isinstance(value, StandIn) else Fixed(repr(value), value)
            if (array := numbers.array_of(value, number_type)) is None:
                raise _refusal(label, "is an integer of more than 64 bits")
            return self._leaf(array, label, number_type, pinned)
        if isinstance(value, jax.Array):
            return self._leaf(value, label)
        if origin := self._origin(value):
            return _outside(origin)
        if isinstance(value, NumpyView):
            value = self._detach(value, label)
        if isinstance(value, StandIn) and not isinstance(value, NumpyBuffer | Choice):
            kind = value.eager_type.__name__
            raise _refusal(
                label, f"holds a value of type {kind} whose size or text depends on arrays"
            )
        adapter = adapter_for(value)
        if adapter and not isinstance(value, FunctionType):
            return self._node(value, adapter, label)
        if adapter or isinstance(value, np.ndarray) or self._trace.journal.birth(value):
            raise _refusal(label, f"holds {describe(value)} that a call makes")
        return Fixed(repr(value) if type(value) in PLAIN else id(value), value)

    def _leaf(
        self, array: jax.Array, label: str, kind: type | None = None, pinned: Fixed | None = None
    ) -> Slot:
        found = jax.typeof(array)
        if is_bounded(found.shape):
            raise _refusal(label, "has a size that depends on the values in an array")
        shape = tuple(size if type(size) is int else str(size) for size in found.shape)
        self.leaves.append(Leaf(name_of(label), shape, found.dtype, found.weak_type, kind, pinned))
        self.arrays.append(array)
        return Slot(len(self.arrays) - 1)

    def _node(self, obj: object, adapter: Adapter, label: str) -> Part:
        if id(obj) in self._numbers:
            return Again(self._numbers[id(obj)])
        if adapter.mutable:
            self._note_copies(obj, self._trace.journal.twins(obj), label)
            self._numbers[id(obj)] = len(self._numbers)
        return Node(adapter, adapter.layout(obj), self._parts(obj, self._contents(obj), label))

    def _detach(self, view: NumpyView, label: str) -> NumpyBuffer:
        base: Any = view
        while isinstance(base, NumpyView):
            base = base.base
        if not same_contents(self._contents(base), self._trace.journal.read(base)):
            raise _refusal(label, "is a view of an array that is written to after a `raise`")
        self._note_copies(view, {id(base), *self._trace.journal.twins(base)}, label)
        self._detached.append(copy := numbers.buffer_of(view))
        return copy

    def _note_copies(self, obj: object, originals: set[int], label: str) -> None:
        """The state will hold `obj` apart from these, so it must not also hold one of them."""
        if id(obj) in self._copied or originals & (self._copied | self._numbers.keys()):
            raise _refusal(label, "may share its memory with another part of the state")
        self._copied |= originals
        origins = self._trace.shadows.origins
        outside = [origins[key] for key in originals if key in origins]
        self.replaced |= {_outside(o) for o in outside if not self._carried.is_callers(o.source)}


def _is_number(value: object) -> bool:
    return numbers.type_of(value.real if isinstance(value, Unread) else value) is not None


def _outside(origin: Origin) -> Outside:
    return Outside(id(origin.real), origin.real, origin.source.label)


def _label(label: str, key: Hashable) -> str:
    if type(key) is Attribute:
        return label if key == VALUE else f"{label}.{key.name}"
    return f"{label}[{key!r}]"


def _refusal(label: str, what: str) -> ConversionError:
    return ConversionError(f"{name_of(label)} cannot be kept from call to call: it {what}")
