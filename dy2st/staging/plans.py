"""Plans for the state after several paths have met, in terms of the outputs of a `lax` call."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dy2st.ir import paths
from dy2st.ir.arrays import cast_to, placement, zeros
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.primitives.bounded import resize
from dy2st.ir.sizes.size import Dim, new_size
from dy2st.staging.exits import Exit
from dy2st.staging.trace import Trace
from dy2st.state.adapters.base import Adapter
from dy2st.values.choices import Choice
from dy2st.values.lazy import peek
from dy2st.values.plain import PLAIN
from dy2st.values.protocol import Contents
from dy2st.values.scalars import ScalarType, staged, standing_for


class Computed(NamedTuple):
    """A slot's value that is worked out from others, inside the `lax` call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(eq=False)
class Forced:
    """A value that must cross as an array even if all paths agree. With no `value`, only a type."""

    type: ArrayType
    scalar_type: ScalarType | None
    value: Any = None

    @property
    def shape(self) -> Any:
        return self.type.shape


@dataclass(eq=False)
class Slot:
    """One array that crosses a `lax` call. Exits of different kinds can share it."""

    type: ArrayType
    values: dict[Exit, Any] = field(default_factory=dict)

    def pick(self, exits: list[Exit], replayed: Mapping[int, Any], default: Any = None) -> Any:
        """The value for whichever of `exits` is taken."""
        result = chosen = None
        for exit in reversed([exit for exit in exits if exit in self.values]):
            if result is not None and self.values[exit] is chosen:
                continue
            value = resolve(self.values[exit], replayed)
            value = cast_to(value, self.type)
            if result is None:
                result, chosen = value, self.values[exit]
            else:
                result, chosen = paths.choose(resolve(exit.taken, replayed), value, result), None
        if result is None:
            return zeros(self.type) if default is None else default
        return cast_to(result, self.type)


def slot_key(path: tuple[Any, ...], array_type: ArrayType) -> Hashable:
    return path, array_type.shape, array_type.dtype, array_type.weak_type, placement(array_type)


def resolve(value: Any, replayed: Mapping[int, Any]) -> Any:
    if isinstance(value, Computed):
        return value.function(*(resolve(arg, replayed) for arg in value.args))
    value = staged(value)
    return replayed.get(id(value), value)


class Keep(NamedTuple):
    """A value that all paths agree on."""

    value: Any


class NewSize(NamedTuple):
    """The size of an axis that differs between paths: the length in a slot, plus `offset`."""

    place: tuple[Any, ...]
    slot: Hashable
    low: int
    room: Dim
    offset: int


class Take(NamedTuple):
    """The array in a slot, or the number that it stands for."""

    slot: Hashable
    scalar_type: ScalarType | None = None
    shape: tuple[Dim | NewSize, ...] | None = None
    """If the slot holds only the buffer of a bounded array, the shape of that."""
    former_types: frozenset[type] = frozenset()
    """Those that it has along some paths, if it is a number that has been promoted."""


class Derived(NamedTuple):
    """`make(array, *args)`, for the array in a slot."""

    slot: Hashable
    make: Callable[..., Any]
    args: tuple[Any, ...]


class OneOf(NamedTuple):
    """A `Choice`."""

    tag: "Merged"
    options: list["Merged"]


@dataclass(eq=False)
class Copy:
    """A new object, whose parts are merged from those of each path's own object."""

    adapter: Adapter
    layout: Hashable
    kept: list[Any]
    replaced: list[Any]
    sources: Mapping[Exit, Any]
    path: tuple[Any, ...]
    """The first place where it is found."""
    parts: dict[Any, "Merged"] = field(default_factory=dict)
    identity: Hashable = None
    """The slot that says which outside object it is, if it may be one."""
    serial: Hashable = None
    """The slot that says which object it is, in a trace that keeps serials."""
    order: Hashable = None
    """The slot that says in which order a dict's keys are, if the paths differ in that."""


Merged = Keep | Take | Derived | OneOf | Copy


@dataclass(eq=False)
class Plan:
    """The state along all exits of one kind."""

    changes: list[tuple[Any, dict[Any, Merged]]] = field(default_factory=list)
    value: Merged = Keep(None)
    slots: dict[Hashable, None] = field(default_factory=dict)
    inexact: str | None = None
    """Names a value that had to become an array, or change its dtype, to fit."""
    sizes: dict[tuple[Any, ...], Dim] = field(default_factory=dict)
    """What each `NewSize` was when the plan was last built, by its place."""
    is_promoted: bool = False
    """Whether one changed its type, which unlike the rest can be seen in the results."""
    binds_a_variable: bool = False
    """Whether a loop's trips assign one that is unbound before it, and that a closure may read."""
    made: dict[Copy, Any] = field(default_factory=dict)
    """The objects from when it was last built."""
    given: dict[Copy, Any] = field(default_factory=dict)
    """Those that exist already."""

    def build(
        self, trace: Trace, outputs: Mapping[Hashable, Any]
    ) -> tuple[list[tuple[Any, Contents]], Any]:
        """Returns the new contents of each changed object, and the exit's value."""
        made = self.made = dict(self.given)
        journal = trace.journal

        def each(parts: dict[Any, Merged]) -> Contents:
            return {key: one(part) for key, part in parts.items()}

        lengths: dict[Hashable, Dim] = {}

        def size_of(size: Dim | NewSize) -> Dim:
            if type(size) is not NewSize:
                return size
            if size.slot not in lengths:
                new = new_size(size.room, size.low)
                lengths[size.slot] = trace.sizes.define(new, outputs[size.slot])
            self.sizes[size.place] = lengths[size.slot] + size.offset
            return self.sizes[size.place]

        @functools.cache
        def bounded(take: Take) -> Any:
            return resize(outputs[take.slot], [*map(size_of, take.shape or ())])

        def one(merged: Merged) -> Any:
            if isinstance(merged, Keep):
                return merged.value
            if isinstance(merged, Take):
                array = outputs[merged.slot] if merged.shape is None else bounded(merged)
                trace.merges.arrays[id(array)] = array
                trace.merges.note_promoted(array, merged.former_types)
                return standing_for(merged.scalar_type, array)
            if isinstance(merged, Derived):
                array = trace.merges.arrays[id(outputs[merged.slot])] = outputs[merged.slot]
                return merged.make(array, *merged.args)
            if isinstance(merged, OneOf):
                return Choice(one(merged.tag), [one(option) for option in merged.options])
            if merged not in made and not merged.adapter.mutable:
                record = merged.adapter.create(merged.layout, each(merged.parts))
                return trace.merges.picked.setdefault(id(record), record)
            if merged not in made:
                obj = made[merged] = merged.adapter.create(merged.layout, {})
                journal.register(obj)
                journal.register_copy(obj)
                journal.restore(obj, each(merged.parts))
                journal.link(obj, merged.kept, merged.replaced, self)
                if merged.identity:
                    trace.merges.identities[id(obj)] = outputs[merged.identity]
                if merged.serial:
                    trace.serials.given[id(obj)] = outputs[merged.serial]
                if merged.order:
                    trace.key_orders.give_tag(obj, outputs[merged.order])
            return made[merged]

        return [(obj, each(parts)) for obj, parts in self.changes], one(self.value)

    def install(self, trace: Trace, outputs: Mapping[Hashable, Any]) -> Any:
        changes, value = self.build(trace, outputs)
        for obj, contents in changes:
            trace.journal.protect(obj)
            trace.journal.restore(obj, contents)
        return value

    def _roots(self) -> list[Merged]:
        return [part for _, parts in self.changes for part in parts.values()]

    def copies(self) -> list[Copy]:
        """Those of objects that can change."""
        pending, found = self._roots(), dict[Copy, None]()
        for part in pending:
            if isinstance(part, OneOf):
                pending += part.options
            elif isinstance(part, Copy) and part not in found:
                found[part] = None
                pending += part.parts.values()
        return [copy for copy in found if copy.adapter.mutable]

    def has_choice(self) -> bool:
        pending, seen = self._roots(), set()
        while pending and not isinstance(pending[-1], OneOf):
            if isinstance(part := pending.pop(), Copy) and part not in seen:
                seen.add(part)
                pending += part.parts.values()
        return bool(pending)

    def signatures(self, with_former_types: bool = False) -> dict[Hashable, Any]:
        """For each location, a value that is equal between plans that treat it alike."""
        numbering: dict[Copy, int] = {}

        def of(merged: Merged) -> Any:
            if isinstance(merged, Keep):
                value = peek(merged.value)
                return repr(value) if type(value) in PLAIN else type(value)
            if isinstance(merged, Take) and with_former_types:
                return merged
            if isinstance(merged, Take | Derived):
                return merged[:3]
            if isinstance(merged, OneOf):
                return [of(merged.tag), *map(of, merged.options)]
            if merged in numbering:
                return numbering[merged]
            numbering[merged] = len(numbering)
            return (
                merged.layout,
                merged.identity,
                merged.order,
                [(key, of(part)) for key, part in merged.parts.items()],
            )

        return {
            id(obj): [(k, of(part)) for k, part in parts.items()] for obj, parts in self.changes
        }
