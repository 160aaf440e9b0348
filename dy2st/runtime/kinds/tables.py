"""Dicts and sets whose keys depend on arrays.

Such a *table* holds one item, under the key `ENTRIES`: a bounded list of pairs of a key and a
value, in the order in which they were added. A look-up compares all keys at once.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.runtime.kinds import bounded_lists
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.indexed import Indexed
from dy2st.runtime.objects.items import missing_item
from dy2st.runtime.objects.logic import choose
from dy2st.staging.bounded_lists import as_tail
from dy2st.staging.branches import split
from dy2st.staging.columns import row
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Attribute
from dy2st.state.provenance import describe
from dy2st.values import operations
from dy2st.values.bounded_lists import ENTRIES, entries_of
from dy2st.values.choices import Choice, may_be_missing
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, Scalar, as_count, as_index, as_number

_TABLES = (dict, defaultdict, Counter, set)


def _is_staged(key: object) -> bool:
    return any(map(_is_staged, key)) if type(key) is tuple else isinstance(key, Scalar)


def _check_hashable(key: object) -> None:
    if type(key) is tuple:
        for part in key:
            _check_hashable(part)
    elif not isinstance(key, Scalar | Exact | Choice):
        hash(tracking.key(key))


def _call(method: Any, *args: object) -> Any:
    return operations.call(method, args, {})


class _Table:
    """One operation on a dict or a set, which may not be a table yet."""

    def __init__(self, trace: Trace, obj: Any) -> None:
        self.trace, self.obj, trace.notes.imitates_python = trace, obj, True
        trace.journal.check(obj)
        trace.key_orders.need(obj)
        trace.shadows.guard_keys(obj)
        self.contents = trace.journal.read(obj)
        self.pairs: list[Any] = tracking.new([])
        if ENTRIES in self.contents:
            self.pairs.append(self.contents[ENTRIES])
            return
        for key, value in self.contents.items():
            if may_be_missing(value):
                split(trace, value, lambda option, key=key: self._append(key, option))  # type: ignore[misc]
            elif type(key) is not Attribute:
                self._append(key, force(value))

    def _append(self, key: object, value: object) -> None:
        if value is not UNBOUND:
            _call(list.append, self.pairs, (key, value))

    def _tail(self) -> Any:
        if (tail := as_tail(self.trace, self.pairs, may_mix=True)) is None:
            raise Refusal(Reason.UNKNOWN_CONTENTS, describe(self.obj))
        return tail

    def _find(self, key: object, found: Callable[[Any], Any], absent: Callable[[], Any]) -> Any:
        """`found` is given the key's position."""
        _check_hashable(key)
        if not self.pairs:
            return absent()
        self.trace.journal.before_write(self.pairs)
        self.pairs[:] = [self._tail()]
        matches = bounded_lists.matches(self.trace, [self.pairs[0].columns[0]], key)
        is_there = as_number(matches.any(), bool)
        return choose(is_there, lambda: found(matches.argmax()), absent)

    def _keep(self) -> None:
        if self.trace.shadows.is_outside(self.obj):  # Each call would need a program of its own.
            raise Refusal(Reason.NEEDS_VALUE, "a new key for a dict or a set of the caller's")
        attributes = {key: part for key, part in self.contents.items() if type(key) is Attribute}
        adapter = adapter_for(self.obj)
        assert adapter
        self.trace.journal.before_write(self.obj)
        adapter.write(self.obj, {ENTRIES: self._tail(), **attributes})

    def _value(self, position: Any) -> Any:
        return row(self.trace, self.pairs[0].columns[1], position)

    def contains(self, key: object) -> Any:
        return self._find(key, lambda _: True, lambda: False)

    def get(self, key: object, default: object = None) -> Any:
        return self._find(key, self._value, lambda: default)

    def item(self, key: object) -> Any:
        if type(self.obj) is Counter:
            return self.get(key, 0)
        return self._find(key, self._value, lambda: missing_item(self.trace, self.obj, key))

    def put(self, key: object, value: object = None) -> None:
        def replace(position: Any) -> None:
            old_key = row(self.trace, self.pairs[0].columns[0], position)
            operations.set_item(self.pairs, as_count(position), (old_key, value))

        self._find(key, replace, lambda: self._append(key, value))
        self._keep()

    def setdefault(self, key: object, default: object = None) -> Any:
        value = self.get(key, default)
        self.put(key, value)
        return value

    def pop(self, key: object, default: object = UNBOUND) -> Any:
        def absent() -> object:
            if default is UNBOUND:
                raise KeyError(key)
            return default

        value = self._find(key, lambda at: _call(list.pop, self.pairs, as_count(at))[1], absent)
        if self.pairs:
            self._keep()
        return value

    def discard(self, key: object) -> None:
        self.pop(key, None)


class View(StandIn):
    """The `keys`, `values` or `items` of a table."""

    def __init__(self, trace: Trace, table: object, column: int | None) -> None:
        self.trace, self.table, self.column = trace, table, column

    @property
    def eager_type(self) -> type:
        return type({0: {}.keys(), 1: {}.values(), None: {}.items()}[self.column])

    def as_list(self) -> list[Any]:
        self.trace.journal.check(self.table)
        if (pairs := entries_of(self.table)) is None:
            raise Refusal(Reason.UNKNOWN_CONTENTS, describe(self.table))
        return tracking.new([pairs if self.column is None else pairs.columns[self.column]])  # type: ignore[no-any-return]


class _Entries(Indexed):
    """A view in a loop, during which its table must not change."""

    def __init__(self, view: View) -> None:
        self.view, self.pairs = view, entries_of(view.table)
        self.count = operations.length(view.as_list())

    def at(self, position: Any) -> Any:
        if entries_of(self.view.table) is not self.pairs:
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a dict that changes during its own loop")
        return row(self.view.trace, self.view.as_list()[0], as_index(position))


def listed(trace: Trace, value: Any, in_any_order: bool = False) -> Any:
    """What a table or its view gives when it is iterated. Any other value is left as it is."""
    if entries_of(value) is not None and (in_any_order or not isinstance(value, set)):
        value = View(trace, value, 0)
    return value.as_list() if isinstance(value, View) else value


def _applies(trace: Trace, obj: object, key: object) -> bool:
    return type(obj) in _TABLES and (entries_of(obj) is not None or _is_staged(key))


def _has_uncertain_place(trace: Trace, obj: Any, key: object) -> bool:
    """Whether only some paths have the key already, and others have come after it."""
    if type(obj) not in _TABLES or trace.shadows.is_outside(obj):
        return False
    if not all(type(part) is int for part in (key if type(key) is tuple else [key])):
        return False
    return may_be_missing(dict.get(obj, key)) and next(reversed(obj)) != key


@operations.get_item.rule(dict, Rank.BOUNDED)
def _get_item(trace: Trace, obj: Any, key: object) -> Any:
    is_fixed = isinstance(key, Scalar) and entries_of(obj) is None and type(obj) is dict
    return _Table(trace, obj).item(key) if _applies(trace, obj, key) and not is_fixed else DECLINED


@operations.set_item.rule(dict, Rank.BOUNDED)
def _set_item(trace: Trace, obj: Any, key: object, value: object) -> Any:
    if not (_applies(trace, obj, key) or _has_uncertain_place(trace, obj, key)):
        return DECLINED
    table = _Table(trace, obj)
    return table.pop(key) if value is UNBOUND else table.put(key, value)


@operations.contains.rule((dict, set), Rank.BOUNDED)
def _contains(trace: Trace, obj: Any, key: object) -> Any:
    is_fixed = isinstance(key, Scalar) and entries_of(obj) is None
    return (
        DECLINED if is_fixed or not _applies(trace, obj, key) else _Table(trace, obj).contains(key)
    )


@operations.length.rule((dict, set, View), Rank.BOUNDED)
def _length(trace: Trace, obj: Any) -> Any:
    items = listed(trace, obj, in_any_order=True)
    return DECLINED if items is obj else operations.length(items)


@operations.truth.rule((dict, set, View), Rank.BOUNDED)
def _truth(trace: Trace, obj: Any) -> Any:
    return DECLINED if (count := _length(trace, obj)) is DECLINED else operations.truth(count)


@operations.by_position.rule((dict, View), Rank.BOUNDED)
def _by_position(trace: Trace, obj: Any) -> Any:
    view = View(trace, obj, 0) if entries_of(obj) is not None else obj
    return _Entries(view) if isinstance(view, View) else DECLINED


_METHODS: dict[object, Callable[..., Any]] = {
    dict.get: _Table.get,
    dict.pop: _Table.pop,
    dict.setdefault: _Table.setdefault,
    set.add: _Table.put,
    set.remove: _Table.pop,
    set.discard: _Table.discard,
}
_VIEWS: dict[object, int | None] = {dict.keys: 0, dict.values: 1, dict.items: None}


@operations.call.rule(MethodDescriptorType, Rank.BOUNDED)
def _call_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or kwargs or type(obj := args[0]) not in _TABLES:
        return DECLINED
    if function in _VIEWS and entries_of(obj) is not None and not args[1:]:
        return View(trace, obj, _VIEWS[function])
    if function not in _METHODS or not 2 <= len(args) <= 2 + isinstance(obj, dict):
        return DECLINED
    # A set has no way to say that an item is there on only some paths.
    is_uncertain = function is set.add and 0 < trace.journal.birth(obj) < trace.region.start.time
    is_fixed = function is dict.get and isinstance(args[1], Scalar) and entries_of(obj) is None
    if is_fixed or not (is_uncertain or _applies(trace, obj, args[1])):
        return DECLINED
    return _METHODS[function](_Table(trace, obj), *args[1:])


@operations.call_with.rule(Counter, Rank.BOUNDED)
def _most_common(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is not Counter.most_common or kwargs or entries_of(args[0]) is None:
        return DECLINED
    by_count = {"key": operator.itemgetter(1), "reverse": True}
    ranked = operations.call(sorted, (View(trace, args[0], None),), by_count)
    if not args[1:] or args[1] is None:
        return ranked
    return operations.get_item(ranked, slice(_call(max, args[1], 0)))
