"""Rolling a loop over many like objects, such as a model's layers.

The trip is traced once, on a *proxy*: a new object of the layers' class, whose arrays are those of
the trip's own layer. Its parts are made when they are first read, so the layers may differ in
whatever the trip does not look at.

A proxy is right only for reading. If the trip changes it or a layer, asks which object it is, or
keeps it for later, the journal has the loop unrolled.
"""

import itertools
import operator
from collections import deque
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.arrays import cast, is_free
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.primitives.pick import pick
from dy2st.runtime.kinds.long_lists import Listed, home_of
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.indexed import Indexed
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging import rolling
from dy2st.staging.inner_gradients import is_never_differentiated
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Attribute, same_keys
from dy2st.state.adapters.containers import FieldsAdapter
from dy2st.state.adapters.instances import InstanceAdapter
from dy2st.state.equality import are_interchangeable
from dy2st.state.journal import CHANGES_ITS_ITEMS, Proxy
from dy2st.state.provenance import library_of
from dy2st.state.reads import compares_by_value
from dy2st.state.shadows import Unread
from dy2st.state.walk import parts_of, reachable
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.choices import Choice
from dy2st.values.lazy import Lazy, force, peek, same
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import Contents, StandIn
from dy2st.values.scalars import as_index

MANY_LAYERS = 16
_LARGEST_STACKED = 2**12
"""In elements. A stack copies each array twice, and a `pick` once, but takes longer to compile."""
_PARTS_SEARCHED = 200
_UNLIKE = "the objects that it goes through differ"


class _Proxies:
    """Makes, for one `position` in one traced trip, what stands for one of several values."""

    def __init__(self, trace: Trace, position: ExactPerTrip) -> None:
        self.trace, self.position, self.region = trace, position, trace.region
        self.loop = next(r for r in trace.regions() if r.depth <= position.axes[0].depth + 1)
        self._index = as_index(position)
        self._count_copies(0)
        self._made: dict[tuple[int, ...], Any] = {}

    def _count_copies(self, elements: int) -> None:
        axis = self.position.axes[-1]
        axis.copied = (axis.copied or 0) + elements

    def give_up(self, reason: str) -> NoReturn:
        if self.trace.is_open(self.loop.jax_trace):
            raise self.position.unroll(reason)
        raise rolling.OneByOne

    def hold_still(self, obj: object) -> None:
        """What is read from it is the same on all trips only if no trip changes it."""
        journal, start = self.trace.journal, self.loop.start
        journal.check(obj)
        start.fixed[id(obj)] = self.give_up
        if id(obj) in start.saved or journal.birth(obj) > start.time:
            self.give_up(CHANGES_ITS_ITEMS)

    def of(self, items: Sequence[Any]) -> Any:
        values = list(map(force, items))
        first = values[0]
        if all(_is_interchangeable(first, value) for value in values):
            return first
        if not self.trace.is_open(self.region.jax_trace) or len({*map(type, values)}) > 1:
            self.give_up(_UNLIKE)
        if type(first) in (bool, int, float, str) and all(value == value for value in values):
            return apply_exactly(operator.getitem, [tuple(values), self.position])
        if (key := tuple(map(id, values))) not in self._made:
            made = self._array(values) if isinstance(first, jax.Array) else self._object(values)
            self._made[key] = made, values  # The values keep their ids.
        return self._made[key][0]

    def _array(self, arrays: list[Any]) -> Any:
        kind, merges = jax.typeof(arrays[0]), self.trace.merges
        is_plain = kind.sharding.mesh.empty and not any(map(is_free, kind.shape))
        if not is_plain or widths.is_wide(kind.dtype) or any(jax.typeof(a) != kind for a in arrays):
            self.give_up(_UNLIKE)
        self._count_copies(kind.size)
        is_picked = kind.size > _LARGEST_STACKED
        inside = itertools.takewhile(lambda region: region is not self.region, self.trace.regions())
        if is_picked and any(region.first_run is None for region in inside):
            self.give_up("each trip would copy an array that only a branch reads")
        with core.set_current_trace(self.region.jax_trace):  # A branch may be the first to read it.
            array = pick(arrays, self._index) if is_picked else self._from_a_stack(arrays)
        merges.arrays[id(array)] = merges.picked[id(array)] = array
        return array

    def _from_a_stack(self, arrays: list[Any]) -> Any:
        """Joined along an axis that they have, which XLA compiles faster than along a new one."""
        kind = jax.typeof(arrays[0])
        with core.set_current_trace(home_of(self.trace, arrays).jax_trace):
            stack = lax.concatenate([a if kind.ndim else lax.reshape(a, [1]) for a in arrays], 0)
        length = len(stack) // len(arrays)
        part = lax.dynamic_slice_in_dim(stack, self._index * length, length)
        return cast(part.reshape(kind.shape), kind.dtype, kind.weak_type)

    def _object(self, objects: list[Any]) -> Any:
        journal, adapter = self.trace.journal, _adapter_of(objects[0])
        if not adapter or any(adapter_for(obj) is None for obj in objects):
            self.give_up(_UNLIKE)
        for obj in objects if adapter.mutable else ():
            self.hold_still(obj)
            self.trace.key_orders.need(obj)
        layout, contents = adapter.layout(objects[0]), list(map(journal.read, objects))
        keys = list(contents[0])
        have_its_keys = all(same_keys([*own], keys) for own in contents)
        if not have_its_keys or any(adapter.layout(obj) != layout for obj in objects):
            self.give_up(_UNLIKE)
        if any(isinstance(peek(v), BoundedList | Choice) for own in contents for v in own.values()):
            self.give_up("arrays decide what its items hold")  # Their keys do not tell that.
        parts = {key: _Part(self, [c[key] for c in contents]) for key in keys}
        given = parts if adapter.mutable else {key: force(part) for key, part in parts.items()}
        journal.register(proxy := adapter.create(layout, given))
        journal.register_copy(proxy)
        journal.proxies[id(proxy)] = Proxy(objects, self.give_up)
        return proxy


class _Part(Lazy):
    """A part of a proxy."""

    __slots__ = ("items", "proxies")

    def __init__(self, proxies: _Proxies, items: list[Any]) -> None:
        self.proxies, self.items = proxies, items

    def compute(self) -> Any:
        return self.proxies.of(self.items)


def _is_interchangeable(first: Any, other: Any) -> bool:
    if same(first, other):
        return True
    if type(first) is not type(other) or isinstance(first, Tracer | StandIn):
        return False
    if type(first) is tuple:
        return len(first) == len(other) and all(map(_is_interchangeable, first, other))
    return not adapter_for(first) and compares_by_value(first) and are_interchangeable(first, other)


def _adapter_of(obj: object) -> Adapter | None:
    """For the kinds of object that work with parts that are not there yet."""
    adapter = adapter_for(obj)
    is_plain = isinstance(adapter, InstanceAdapter | FieldsAdapter)
    return adapter if is_plain and not isinstance(obj, deque | set | BaseException) else None


def _may_roll(trace: Trace, items: Sequence[Any]) -> bool:
    """On a GPU, and for a gradient, the copies and the loop would cost more than they save."""
    if not rolling.may_index() or jax.default_backend() != "cpu":
        return False
    first, *others = map(_without_reading, items)
    if any(type(_without_reading(item)) is not type(first) for item in others):
        return False
    if not _holds_an_array(first) or not is_never_differentiated(trace):
        return False
    rolling.choices().has_indexed = True
    return True


def _without_reading(value: Any) -> Any:
    return value.real if isinstance(value, Unread) else peek(value)


def _holds_an_array(item: object) -> bool:
    def read(value: object) -> Contents | None:
        parts = None if isinstance(value, Tracer | StandIn | FunctionType) else parts_of(value)
        return parts and {key: _without_reading(part) for key, part in parts.items()}

    found = itertools.islice(reachable([item], read), _PARTS_SEARCHED)
    return any(isinstance(value, jax.Array) and value.ndim for value in found)


class _Layers(Listed):
    """A list or tuple of like objects, by position."""

    def at(self, position: Any) -> Any:
        if type(position) is int:
            return super().at(position)
        if not isinstance(position, ExactPerTrip):
            raise rolling.OneByOne
        self.check()
        item = _item(self.trace, self.values, position)
        return super().at(position.concrete()) if item is DECLINED else item


@operations.by_position.rule((list, tuple), Rank.CONTAINER - 1)
def _by_position(trace: Trace, values: Any) -> Any:
    is_long = type(values) in (list, tuple) and len(values) >= MANY_LAYERS
    if not is_long or not _may_roll(trace, values):
        return DECLINED
    tracking.touch(trace, values)
    return _Layers(trace, values, has_arrays=True)


class _InContainer(Indexed):
    """A library's list of layers, such as `nnx.List`, by position."""

    def __init__(self, container: object, count: int) -> None:
        self.container, self.count = container, count

    def at(self, position: Any) -> Any:
        if type(position) is not int and not isinstance(position, ExactPerTrip):
            raise rolling.OneByOne
        self.check()
        return operations.get_item(self.container, position)

    def check(self) -> None:
        if not same(operations.length(self.container), self.count):
            raise rolling.OneByOne


@operations.by_position.rule(Sequence, Rank.CONTAINER - 1)
def _container_by_position(trace: Trace, container: Any) -> Any:
    for name in ("__iter__", "__getitem__", "__len__"):
        method = getattr(type(container), name, None)
        if type(method) is not FunctionType or not library_of(method).converts(method):
            return DECLINED
    count = operations.length(container)
    if type(count) is not int or count < MANY_LAYERS:
        return DECLINED
    may_roll = _may_roll(trace, [operations.get_item(container, 0)])
    return _InContainer(container, count) if may_roll else DECLINED


def _by_key(trace: Trace, holder: object, key: ExactPerTrip, keys: Sequence[Hashable]) -> Any:
    """`keys` are those of the holder's contents that `key` names, trip by trip."""
    contents = trace.journal.read(holder)
    places = {name: place for place, name in enumerate(dict.fromkeys(keys))}
    is_long = len(contents) >= MANY_LAYERS and 2 * len(places) >= MANY_LAYERS
    if not is_long or not places.keys() <= contents.keys():
        return DECLINED
    items = [contents[name] for name in places]
    if not _may_roll(trace, items):
        return DECLINED
    table = dict(zip(key.table(), map(places.__getitem__, keys), strict=True))
    is_position = type(key.sample) is int and all(map(operator.eq, table, table.values()))
    proxies = _Proxies(trace, key if is_position else apply_exactly(table.__getitem__, [key]))
    if type(holder) is not tuple:
        proxies.hold_still(holder)
    return proxies.of(items)


def _is_settled(key: object, *kinds: type) -> bool:
    is_per_trip = isinstance(key, ExactPerTrip) and type(key.sample) in kinds
    return is_per_trip and not (key.provisional or key.inputs)  # type: ignore[attr-defined]


@operations.get_item.rule((list, tuple, dict), Rank.CONTAINER)
def _item(trace: Trace, holder: Any, key: Any) -> Any:
    """`layers[i]`, or `params[f"layer{i}"]`."""
    if type(holder) not in (list, tuple, dict) or len(holder) < MANY_LAYERS:
        return DECLINED
    if type(holder) is dict:
        is_plain = _is_settled(key, int, str) and id(holder) not in trace.journal.owners
        return _by_key(trace, holder, key, key.table()) if is_plain else DECLINED
    if not _is_settled(key, int):
        return DECLINED
    tracking.touch(trace, holder)
    return _by_key(trace, holder, key, [at + len(holder) * (at < 0) for at in key.table()])


@operations.call.rule(type(getattr), Rank.USERS + 1)
def _attribute(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`getattr(self, f"layer{i}")`, which is also how `nnx.List` gets its items."""
    if function is not getattr or kwargs or len(args) != 2 or not _is_settled(args[1], str):
        return DECLINED
    holder, name = args
    if not isinstance(adapter_for(holder), InstanceAdapter):
        return DECLINED
    names = name.table()
    is_computed = any(hasattr(type(holder), one) for one in set(names))
    if is_computed or python_method(trace, holder, "__getattribute__"):
        return DECLINED
    return _by_key(trace, holder, name, list(map(Attribute, names)))
