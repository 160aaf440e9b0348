"""Working out what several paths have in common, and which arrays must tell them apart.

Merging never fails. Arrays and numbers of one shape share a slot, objects of one layout merge part
by part, and any other values become a `Choice`. An object that ends up with different keys is
spoiled, which is refused only if it is used again.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.arrays import spec
from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.sizes.size import Dim, Shape, Size, is_bounded, original
from dy2st.staging import rolling
from dy2st.staging.array_types import (
    apart_by_type,
    apart_unless_held,
    common_type,
    eager_dtype,
    is_key,
    numbers_apart,
    type_of,
)
from dy2st.staging.bounded_lists import as_tables, even_out
from dy2st.staging.bounded_slots import Growth, SizeMerge, as_buffer, family_of, length_along
from dy2st.staging.exits import Exit, Restart
from dy2st.staging.key_orders import descending
from dy2st.staging.plans import (
    Computed,
    Copy,
    Derived,
    Forced,
    Keep,
    Merged,
    OneOf,
    Plan,
    Slot,
    Take,
    slot_key,
)
from dy2st.staging.promotions import former_types
from dy2st.staging.records import FIRST_CAPACITY, Promotion
from dy2st.staging.reshaping import Shapes
from dy2st.staging.scan_rows import ScanRow
from dy2st.staging.serials import Serials
from dy2st.staging.shared_slots import share_slots
from dy2st.staging.stacked_lists import stack_across
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Attribute, are_exact, same_keys
from dy2st.state.adapters.callables import VALUE
from dy2st.state.equality import shown, told_apart
from dy2st.state.journal import SPOILED
from dy2st.state.provenance import describe
from dy2st.state.reads import compares_by_value
from dy2st.state.shadows import Unread
from dy2st.values.bounded_lists import ENTRIES, tail_of
from dy2st.values.choices import Choice
from dy2st.values.deferred import Deferred
from dy2st.values.lazy import force, peek, same
from dy2st.values.numpy_arrays import NumpyBuffer, NumpyView
from dy2st.values.plain import NUMBERS, UNBOUND
from dy2st.values.protocol import Contents, StandIn
from dy2st.values.scalars import Exact, FreeSize, Number, Scalar

Values = dict[Exit, Any]
_SPARE_TRIPS = 2**12
A_NUMBER = "a Python number"
"""What makes a plan inexact, if nothing else does."""


class _Option(NamedTuple):
    """One value that a location may have along one exit."""

    exit: Exit
    value: Any


class Merge:
    """Compares the state along some exits. Gives a `Plan` for each kind, and their slots."""

    def __init__(
        self,
        trace: Trace,
        exits: Iterable[Exit],
        since: int,
        dead: Callable[[Hashable], Collection[int]],
        on_host: Callable[[Values], Any] | None = None,
        leave_loop: Callable[[Exit, Any], Any] | None = None,
        lists_grow: bool = False,
        growth: Growth | None = None,
    ) -> None:
        """Distinct objects are merged into one if some were born after `since`.

        `dead` gives, for a kind of exit, the ids of objects that do not matter along it. `on_host`
        may merge Python values without arrays, and `leave_loop` replaces each `Exact`. If
        `lists_grow`, distinct lists merge whatever their lengths. A loop gives its `growth`.
        """
        self._growth = growth
        self.limits: dict[Hashable, Dim] = {}
        """For each slot of a length that may have outgrown its buffer, the room."""
        self.trace, self.journal, self.since = trace, trace.journal, since
        self._on_host, self._leave_loop, self._lists_grow = on_host, leave_loop, lists_grow
        self.groups: dict[Hashable, list[Exit]] = {}
        for exit in exits:
            self.groups.setdefault(exit.kind, []).append(exit)
        self.slots: dict[Hashable, Slot] = {}
        self.left_behind: list[NumpyBuffer] = []
        """Arrays that a loop starts with, and may write to under a name that it then rebinds."""
        self.plans = {kind: self._plan(group, dead(kind)) for kind, group in self.groups.items()}
        if not leave_loop and len(self.groups) > 1:
            share_slots(trace, self.groups, self.plans, self.slots, dead)

    def _plan(self, group: list[Exit], dead: Collection[int]) -> Plan:
        plan = self._current = Plan()
        self._group = group
        self._memo: dict[Hashable, Merged] = {}
        self._order_slots: dict[Hashable, Hashable] = {}
        if isinstance(group[0].value, Restart):  # Nothing that it did is kept.
            plan.value = Keep(group[0].value)
            return plan
        self._sizes = SizeMerge(self.trace, group[0].kind, self._growth, self._fill_slot)
        journal = self.journal
        touched = {
            key: obj
            for exit in group
            for key, (obj, _) in exit.state.saved.items()
            if key not in dead and not self._is_inner(exit, obj)
            # What an earlier pass over a loop's body made is gone, even if a write spoils it.
            if not (self._leave_loop and journal.birth(obj) > self.since)
        }
        changed = []
        for obj in sorted(touched.values(), key=journal.birth):
            birth, now = journal.birth(obj), journal.read(obj)
            versions = {e: journal.read(obj, e.state) for e in group if birth < e.state.time}
            if not all(same_contents(contents, now) for contents in versions.values()):
                changed.append((obj, now, versions))
        self._replaced = {
            id(peek(part))
            for _, now, versions in ([] if self._leave_loop else changed)
            for key, part in now.items()
            if any(contents.get(key) is not part for contents in versions.values())
        }
        plan.changes = [(obj, self._contents(obj, each, (id(obj),))) for obj, _, each in changed]
        plan.value = self._unify({exit: exit.value for exit in group}, ())
        plan.inexact = "an array's shape" if self._sizes.is_inexact else plan.inexact
        self.limits |= self._sizes.limits
        return plan

    def _is_inner(self, exit: Exit, value: Any) -> bool:
        if not exit.region:
            return False
        if isinstance(value, Tracer):
            return owner_of(value) is exit.region.jax_trace
        return bool(self.journal.birth(value) > exit.region.start.time)

    def _contents(
        self, obj: Any, versions: Mapping[Exit, Contents], path: tuple[Any, ...]
    ) -> dict[Any, Merged]:
        spoiled = [contents[SPOILED] for contents in versions.values() if SPOILED in contents]
        if type(obj) in (list, deque) and not spoiled:
            lists = [list(contents.values()) for contents in versions.values()]
            states = [exit.state for exit in versions]
            in_loop, trips = bool(self._leave_loop), self._trips_to_make_room_for(obj)
            if evened := even_out(
                self.trace, obj, lists, in_loop, states, trips, bool(self._on_host)
            ):
                versions = {e: dict(enumerate(i)) for e, i in zip(versions, evened, strict=True)}
                if all(tail_of(items) is None for items in lists):
                    self._current.inexact = "a list's length"
        if not spoiled and any(ENTRIES in contents for contents in versions.values()):
            tables = as_tables(self.trace, versions, bool(self._leave_loop))
            spoiled = [] if tables else [Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))]
            versions = tables or versions
        keys = None if spoiled else _common_keys(obj, list(versions.values()))
        if keys is None:
            refusal = spoiled[0] if spoiled else Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))
            if self._leave_loop and type(obj) is NumpyBuffer and path == (id(obj),):
                self.left_behind.append(obj)
            else:
                self._current.inexact = describe(obj)
            return {SPOILED: Keep(refusal)}
        if any(len(contents) != len(keys) for contents in versions.values()):
            self.trace.shadows.guard_keys(obj)
        if any(not _is_in_order(contents, keys) for contents in versions.values()):
            self.trace.merges.reordered.add(type(obj))
        rows = self._stacked(versions, keys, path) if type(obj) is list else {}
        return {
            key: rows.get(key)
            or self._unify({e: c.get(key, UNBOUND) for e, c in versions.items()}, (*path, key))
            for key in keys
        }

    def _stacked(
        self, versions: Mapping[Exit, Contents], keys: list[Any], path: tuple[Any, ...]
    ) -> dict[Any, Merged]:
        if not (stack := stack_across(self.trace, versions, keys, bool(self._leave_loop))):
            return {}
        if stack.is_promoted:
            self._current.inexact = self._current.inexact or "an array's dtype"
            self._current.is_promoted = True
        row, stands_for = stack.row
        kind = spec((len(stack.keys), *row.shape), row.dtype, row.weak_type)
        slot = self._fill_slot((*path, ScanRow), kind, dict(stack.arrays))
        return {key: Derived(slot, ScanRow, (n, stands_for)) for n, key in enumerate(stack.keys)}

    def _trips_to_make_room_for(self, items: object) -> int:
        """Room for trips that are not made would slow a search of the list."""
        growth = self._growth
        if not growth or not growth.trips or self.trace.options.capacity != FIRST_CAPACITY:
            return 0
        if id(items) in self.trace.merges.shifted:
            return 0
        is_searched = self.journal.last_read.get(id(items), 0) > self.since
        is_cheap = growth.trips <= _SPARE_TRIPS and not is_searched
        return growth.trips if growth.is_rolled or is_cheap else 0

    def _unify(self, values: Values, path: tuple[Any, ...]) -> Merged:
        first = next(iter(values.values()))
        if isinstance(first, Unread) and all(value is first for value in values.values()):
            return Keep(first)
        values = {exit: self._settled(exit, value) for exit, value in values.items()}
        first = next(iter(values.values()))
        if all(same(value, first) for value in values.values()) and self._can_keep(first, values):
            return Keep(first)
        if self._on_host and (merged := self._on_host(values)) is not None:
            return Keep(merged)
        classes = self._classify(values, may_promote=all(step is not Deferred for step in path))
        if len(classes) == 1 and not any(isinstance(v, Choice) for v in values.values()):
            return self._alike(next(iter(classes)), values, path)
        return self._one_of(values, classes, path)

    def _settled(self, exit: Exit, value: Any) -> Any:
        value = force(value)
        return (
            self._leave_loop(exit, value)
            if self._leave_loop and isinstance(value, Exact)
            else value
        )

    def _can_keep(self, value: Any, exits: Iterable[Exit]) -> bool:
        if isinstance(value, Forced | FreeSize):
            return isinstance(value, FreeSize) and self.trace.sizes.is_visible(value.size)
        adapter = None if isinstance(value, Tracer) else adapter_for(value)
        if adapter and not adapter.mutable:
            parts = [peek(part) for part in adapter.read(value).values()]
            has_symbol = self._leave_loop and any(isinstance(part, Exact) for part in parts)
            return not has_symbol and all(self._can_keep(part, exits) for part in parts)
        is_copyable = adapter or isinstance(value, Tracer)
        return not (is_copyable and any(self._is_inner(exit, value) for exit in exits))

    def _classify(self, values: Values, may_promote: bool) -> dict[Hashable, list[_Option]]:
        """Sort all possible values into classes whose members can be merged."""
        options = [
            _Option(exit, self._settled(exit, option))
            for exit, value in values.items()
            for option in (value.options if isinstance(value, Choice) else [value])
        ]
        kinds = self._joining_shapes(options, [self._kind(option) for option in options])
        apart = apart_unless_held if may_promote else apart_by_type
        kinds = apart(kinds, [option.value for option in options])
        if self.trace.options.promotion is Promotion.AVOIDED:
            kinds = numbers_apart(kinds, [o.value for o in options], self.trace.options.sentinels)
        joins_all = rolling.choices().joins_objects
        young = {
            kind
            for kind, (_, value) in zip(kinds, options, strict=True)
            if kind[0] == "object" and (joins_all or self.journal.birth(value) > self.since)
        }
        if self._is_kept_or_replaced([value for _, value in options]):
            young.update(kinds[:1] if len(set(kinds)) == 1 else ())
        classes: dict[Hashable, list[_Option]] = {}
        self._positions: dict[Exit, list[Hashable]] = {exit: [] for exit in values}
        for kind, option in zip(kinds, options, strict=True):
            if kind[0] == "object" and kind not in young:
                kind = (*kind, id(option.value))
            while kind in self._positions[option.exit]:  # Two options of one Choice stay apart.
                kind = (*kind, None)
            self._positions[option.exit].append(kind)
            classes.setdefault(kind, []).append(option)
        return classes

    def _is_kept_or_replaced(self, values: list[Any]) -> bool:
        """As by `if is_better: best = candidate`, which in a loop would pile up options."""
        if any(type(value) is not NumpyBuffer for value in values):
            return False
        others = [value for value in values if id(value) not in self._replaced]
        is_one_kept = len({id(value) for value in values} & self._replaced) == 1
        return is_one_kept and all(map(self.journal.birth, others))

    def _joining_shapes(self, options: list[_Option], kinds: list[Any]) -> list[Any]:
        """Arrays of one rank and dtype are one class if one is bounded or a loop resizes them."""
        choices = rolling.choices()
        limits = choices.shapes if choices.depth else Shapes()
        if views := [value for _, value in options if type(value) is NumpyView]:
            limits.check_views(views, is_carried=self._growth is not None)
        families: dict[Hashable, dict[int, Shape]] = {}
        for at, option in enumerate(options):
            if found := family_of(option.value):
                families.setdefault(found[0], {})[at] = found[1]
        joined = list(kinds)
        for shapes in (s for s in families.values() if len(set(s.values())) > 1):
            if any(map(is_bounded, shapes.values())) or self._joins_fixed_shapes():
                for at in shapes:
                    joined[at] = kinds[min(shapes)]
                # Options of one Choice stay apart, whatever their class.
                limits.check_count(max(Counter(options[at].exit for at in shapes).values()))
            else:
                limits.check_count(len(set(shapes.values())))
        return joined

    def _joins_fixed_shapes(self) -> bool:
        if self._growth:
            self._growth.has_joined |= self._growth.joins_fixed_shapes
            return self._growth.joins_fixed_shapes
        if are_joined := rolling.choices().shapes.are_joined:
            self._current.inexact, self._current.is_promoted = "an array's shape", True
        return are_joined

    def _kind(self, option: _Option) -> tuple[Any, ...]:
        value = option.value
        if (array_type := type_of(value)) is not None:
            return "array", array_type.shape, array_type.dtype if is_key(array_type) else None
        adapter = adapter_for(value)
        if not adapter:
            is_value = not isinstance(value, StandIn) and compares_by_value(value)
            return "atom", type(value), (value, shown(value)) if is_value else id(value)
        keys = self.journal.read(value, option.exit.state)
        is_unordered = self.trace.key_orders.may_merge(value, keys)
        self.trace.shadows.guard_keys(value, is_unordered)
        exact = keys if are_exact(keys) else map(told_apart, keys)
        keys_as = frozenset if is_unordered else tuple
        size = None if self._lists_grow and type(value) is list else keys_as(exact)
        shape: tuple[Any, ...] = (adapter, adapter.layout(value), size)
        if isinstance(value, FunctionType):  # Closures over different variables stay apart.
            cells = [c for c in keys.values() if isinstance(c, CellType | dict)]
            shape += tuple(id(c) for c in cells if not self._is_inner(option.exit, c))
        if isinstance(value, BaseException):  # Its `args` can be nothing but a tuple.
            shape += (len(keys.get("args", ())),)
        return ("object" if adapter.mutable else "record", *shape)

    def _alike(self, kind: Any, values: Values, path: tuple[Any, ...]) -> Merged:
        first = next(iter(values.values()))
        if all(same(value, first) for value in values.values()) and self._can_keep(first, values):
            return Keep(first)
        if kind[0] == "atom":
            return Keep(first)
        identity = tuple((exit, id(value)) for exit, value in values.items())
        if identity in self._memo:
            return self._memo[identity]
        if kind[0] == "array":
            merged = self._slot(values, path)
            if all(isinstance(value, Tracer | Scalar) for value in values.values()):
                self._memo[identity] = merged
            return merged
        inner = [v for exit, v in values.items() if self._is_inner(exit, v)]
        outer = [v for exit, v in values.items() if not self._is_inner(exit, v)]
        copy = Copy(kind[1], kind[2], outer, inner, values, path)
        if kind[0] == "object":
            self._memo[identity] = copy
            copy.identity, copy.serial = self._identity(values, path), self._serial(values, path)
        versions = {exit: self.journal.read(value, exit.state) for exit, value in values.items()}
        if isinstance(first, dict):
            copy.order = self._order(values, versions, path)
        if copy.order:
            versions = {exit: descending(contents) for exit, contents in versions.items()}
        inside = (*path, Deferred) if type(first) is Deferred else path
        copy.parts = self._contents(first, versions, inside)
        return copy

    def _order(
        self, dicts: Values, versions: Mapping[Exit, Contents], path: tuple[Any, ...]
    ) -> Hashable:
        """The slot for the order of their keys, if needed. A model's many dicts share one."""
        if any(SPOILED in contents for contents in versions.values()):
            return None
        if not (tags := self.trace.key_orders.tags_to_merge(dicts, versions)):
            return None
        numbers = [id(tag) if isinstance(tag, Tracer) else tag for tag in tags.values()]
        if (key := (*zip(tags, numbers, strict=True),)) not in self._order_slots:
            self._order_slots[key] = self._tag_slot((*path, descending), tags)
        return self._order_slots[key]

    def _identity(self, values: Values, path: tuple[Any, ...]) -> Hashable:
        """So that the caller gets its own object back, and not a copy, if the path kept that."""
        trace, numbers = self.trace, self.trace.merges.outside_numbers
        tags: Values = {}
        for exit, value in values.items():
            if id(value) in trace.shadows.origins:
                tags[exit] = numbers.setdefault(id(value), len(numbers) + 1)
            else:
                tags[exit] = force(trace.merges.identities.get(id(value), 0))
        is_needed = any(isinstance(tag, Tracer) or tag for tag in tags.values())
        return self._tag_slot((*path, Copy), tags) if is_needed else None

    def _serial(self, values: Values, path: tuple[Any, ...]) -> Hashable:
        """The host builds an option that is not chosen too, and must not take it for another."""
        if not (serials := self.trace.serials).length:
            return None
        tags = {
            e: serials.of(values[e]) if e in values else serials.of_nothing for e in self._group
        }
        return self._fill_slot((*path, Serials), serials.type, tags)

    def _tag_slot(self, path: tuple[Any, ...], tags: Values) -> Hashable:
        return self._fill_slot(path, spec((), np.int32), tags)

    def _fill_slot(self, path: tuple[Any, ...], array_type: ArrayType, values: Values) -> Hashable:
        key = slot_key(path, array_type)
        self.slots.setdefault(key, Slot(array_type)).values.update(values)
        self._current.slots[key] = None
        return key

    def _slot(self, values: Values, path: tuple[Any, ...]) -> Take:
        found = common_type(list(values.values()), in_loop=bool(self._leave_loop))
        assert found
        is_lifted = any(isinstance(_unboxed(v), (*NUMBERS, Exact)) for v in values.values())
        dtype = eager_dtype(Forced(*found))
        is_promoted = any(eager_dtype(value) != dtype for value in values.values())
        if (is_lifted or is_promoted) and not self._follows_arrays(values):
            reason = A_NUMBER if is_lifted else "an array's dtype"
            self._current.inexact = self._current.inexact or reason
            self._current.is_promoted |= is_promoted
        unboxed = {exit: _unboxed(value) for exit, value in values.items()}
        for exit, value in unboxed.items():
            if isinstance(value, FreeSize) and type(value.size) is Size:
                unboxed[exit] = length_along(exit, original(value.size))
        shapes = {exit: type_of(value).shape for exit, value in values.items()}
        if len(set(shapes.values())) == 1 and not is_bounded(found.array.shape):
            slot = self._fill_slot(path, found.array, unboxed)
            return Take(
                slot, found.scalar, None, former_types(self.trace, values.values(), found.scalar)
            )
        shape, rooms = self._sizes.merged(path, shapes)
        kind = found.array.update(shape=rooms)
        buffers = {e: as_buffer(v, self._is_inner(e, v), kind) for e, v in unboxed.items()}
        return Take(self._fill_slot(path, kind, buffers), None, shape)

    def _follows_arrays(self, values: Values) -> bool:
        """Whether a loop's trips leave this a value that array-valued control flow made anyway."""
        made = _of_the_last_pass(values)
        merged = self.trace.merges.arrays
        is_made = all(
            isinstance(v, Number) or id(v.array if isinstance(v, Scalar) else v) in merged
            for v in made
        )
        return bool(self._leave_loop and made and is_made)

    def _one_of(
        self, values: Values, classes: dict[Hashable, list[_Option]], path: tuple[Any, ...]
    ) -> Merged:
        index = {kind: position for position, kind in enumerate(classes)}
        tags: Values = {}
        for exit, value in values.items():
            table = [index[kind] for kind in self._positions[exit]]
            if not isinstance(value, Choice):
                tags[exit] = table[0]
            elif table == list(range(len(table))):
                tags[exit] = value.tag
            else:
                tags[exit] = Computed(lambda t, tag: jnp.asarray(t)[tag], (table, value.tag))
        key = self._tag_slot((*path, OneOf), tags)
        plan, before = self._current, self._current.inexact
        options = [
            self._alike(kind, dict(members), (*path, OneOf, index[kind]))
            for kind, members in classes.items()
        ]
        made = [value for exit, value in values.items() if exit.region]
        is_variable = self._leave_loop and path[1:] == (VALUE,) and len(classes) == 2
        if is_variable and all((value is UNBOUND) != bool(e.region) for e, value in values.items()):
            plan.binds_a_variable = True
        elif not (self._leave_loop and made and all(isinstance(value, Choice) for value in made)):
            plan.inexact = "a value's type"
        elif plan.inexact is A_NUMBER and not plan.is_promoted:
            plan.inexact = before  # Arrays decide on each trip anyway which number it is.
        return OneOf(Take(key), options)


def _of_the_last_pass(values: Values) -> list[Any]:
    regions = [exit.region for exit in values if exit.region]
    return [value for exit, value in values.items() if regions and exit.region is regions[-1]]


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, Forced) else value


def same_contents(a: Contents, b: Contents) -> bool:
    is_alike = len(a) == len(b) and all(map(same, a.values(), b.values()))
    return is_alike and same_keys(list(a), list(b))


def _is_in_order(contents: Contents, keys: list[Any]) -> bool:
    own = [key for key in contents if type(key) is Attribute]
    return not own[1:] or own == [key for key in keys if type(key) is Attribute and key in contents]


def _common_keys(obj: Any, versions: list[Contents]) -> list[Any] | None:
    """The keys of the merged object. An attribute or a dict's key may be missing on some paths."""
    keys = list(dict.fromkeys(itertools.chain(*versions)))
    for contents in versions:
        own = [key for key in contents if type(key) is not Attribute]
        items = [k for k in keys if type(k) is not Attribute]
        expected = [k for k in items if k in contents] if isinstance(obj, dict) else items
        if not same_keys(own, expected):
            return None
    return keys
