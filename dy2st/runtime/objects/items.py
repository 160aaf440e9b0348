"""Subscripts, `len` and `in` on Python's containers and the user's objects."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.arrays import has_kind
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.foreign import library
from dy2st.runtime.objects import iteration, text, tracking, variables
from dy2st.runtime.objects.logic import as_bool, either
from dy2st.runtime.objects.lookups import python_method
from dy2st.runtime.objects.queries import query
from dy2st.staging.array_types import looked_up
from dy2st.staging.branches import raise_if, split
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe, is_users, library_of
from dy2st.values import operations
from dy2st.values.choices import Choice, may_be_missing
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import lone_integer
from dy2st.values.operations import Rank
from dy2st.values.plain import NUMBERS, PLAIN, UNBOUND
from dy2st.values.scalars import Exact, Number, Scalar, as_index, size_as_number, staged

_SEQUENCES = (list, tuple, deque, range, str)


@operations.get_item.rule(object, Rank.OBJECT)
def _get_item(trace: Trace, obj: Any, index: Any) -> Any:
    if isinstance(obj, (*_SEQUENCES, dict)):
        index = size_as_number(index)
    if isinstance(obj, _SEQUENCES):
        index = lone_integer(index)
    if method := python_method(trace, obj, "__getitem__"):
        is_layer_list = isinstance(obj, Sequence) and library_of(method.__func__).takes_arrays
        if is_layer_list and isinstance(index, Number) and _is_traced_integer(index):
            return _staged_item(trace, obj, list(operations.iterate(obj)), index)
        return operations.call(method, (index,), {})
    if isinstance(obj, _SEQUENCES):
        return _sequence_item(trace, obj, index)
    if isinstance(obj, dict):
        return dict_item(trace, obj, index, lambda key: missing_item(trace, obj, key))
    return library.call_library(trace, operator.getitem, (obj, index), {}, numeric=False)


def _is_traced_integer(index: Any) -> bool:
    kinds = "iub" if isinstance(index, Number) else "iu"  # Only Python's own `bool` is an index.
    index = index.array if isinstance(index, Scalar) else index
    return isinstance(index, Tracer) and not index.shape and has_kind(index, kinds)


def _sequence_item(trace: Trace, obj: Any, index: Any) -> Any:
    if isinstance(index, ExactPerTrip) or _is_traced_integer(index):
        values = list(operations.iterate(obj))
        if not isinstance(index, ExactPerTrip):
            return _staged_item(trace, obj, values, index)
        if all(type(value) in PLAIN for value in values):
            return apply_exactly(operator.getitem, [tuple(values), index])
    index = plain_index(index)
    if adapter_for(obj):
        origin = trace.shadows.origins.get(id(obj))
        trace.journal.check(obj)
        trace.journal.last_read[id(obj)] = trace.journal.now()
        # An item that was there from the start is found again whatever the length is.
        if not (type(index) is int and origin and 0 <= index and index in origin.initial):
            tracking.touch(trace, obj)
    result = obj[index]
    return (
        tracking.new(result) if type(result) is list and isinstance(index, slice) else force(result)
    )


def plain_index(index: Any) -> Any:
    if isinstance(index, slice):
        return slice(*map(plain_index, (index.start, index.stop, index.step)))
    return index.concrete() if isinstance(index, Exact) else index


def _checked_position(trace: Trace, size: int, index: Any, fail: Callable[[], Any]) -> Any:
    position = as_index(index)
    if not size:
        fail()
    raise_if(trace, (position < -size) | (position >= size), fail)
    return jnp.clip(jnp.where(position < 0, position + size, position), 0, size - 1)


def _staged_item(trace: Trace, obj: Any, values: list[Any], index: Any) -> Any:
    position = _checked_position(
        trace, len(values), index, lambda: operations.get_item(obj, len(values))
    )
    has_sentinel = not trace.options.sentinels.keys().isdisjoint(map(id, values))
    if not has_sentinel and (number := looked_up(values, position)) is not None:
        trace.merges.arrays[id(number.array)] = number.array
        return number
    return split(trace, Choice(position, values), lambda value: value)


def dict_item(trace: Trace, obj: Any, key: Any, missing: Callable[[Any], Any]) -> Any:
    if isinstance(key, ExactPerTrip):
        table = dict(tracking.opened(trace, obj))
        if all(type(value) in PLAIN for value in table.values()):
            return apply_exactly(table.__getitem__, [key])
    if isinstance(key, Scalar):
        keys = [k for k in operations.iterate(obj) if isinstance(k, NUMBERS)]
        tag = jnp.argmax(
            jnp.stack([*(staged(operations.binary("==", key, k)) for k in keys), jnp.asarray(True)])
        )
        options = [*(force(obj[k]) for k in keys), UNBOUND]
        return split(trace, Choice(tag, options), lambda v: missing(key) if v is UNBOUND else v)
    key, holder = tracking.key(key), trace.journal.owners.get(id(obj), obj)
    trace.journal.check(holder)

    def absent() -> Any:
        trace.shadows.guard_keys(holder, in_any_order=True)
        return missing(key)

    return variables.bound(trace, dict.get(obj, key, UNBOUND), absent)


def missing_item(trace: Trace, obj: Any, key: Any) -> Any:
    if method := python_method(trace, obj, "__missing__"):
        return operations.call(method, (key,), {})
    if (factory := force(getattr(obj, "default_factory", None))) is None:
        raise KeyError(key)
    value = operations.call(factory, (), {})
    operations.set_item(obj, key, value)
    return value


@operations.set_item.rule(object, Rank.OBJECT)
def _set_item(trace: Trace, obj: Any, index: Any, value: Any) -> None:
    given = () if value is UNBOUND else (value,)
    if method := python_method(trace, obj, "__setitem__" if given else "__delitem__"):
        operations.call(method, (index, *given), {})
    elif isinstance(obj, dict | list | deque):
        store(trace, obj, index, value)
    elif isinstance(obj, np.ndarray) and not trace.untracked.has(obj):  # Its age is not known.
        raise Refusal(Reason.OPAQUE_OBJECT, f"{describe(obj)}, which is written to,")
    else:
        function = operator.setitem if given else operator.delitem
        library.call_library(trace, function, (obj, index, *given), {}, numeric=False)


def store(trace: Trace, obj: Any, index: Any, value: Any = UNBOUND) -> None:
    if isinstance(obj, dict):
        index = tracking.key(index)
        trace.shadows.guard_keys(obj, in_any_order=True)
        if value is UNBOUND or not dict.__contains__(obj, index):
            trace.key_orders.hold(obj)
        if may_be_missing(dict.get(obj, index)):
            if value is UNBOUND or next(reversed(obj)) != index:  # Its place is uncertain.
                raise Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))
    elif _is_traced_integer(index) and value is not UNBOUND:
        size = operations.length(obj)
        position = _checked_position(trace, size, index, lambda: obj.__setitem__(size, value))
        split(trace, Choice(position, range(size)), lambda at: store(trace, obj, at, value))
        return
    else:
        tracking.touch(trace, obj)
        index = plain_index(index)
        if isinstance(index, slice) and value is not UNBOUND:
            value = list(operations.iterate(value))
    trace.journal.before_write(trace.journal.owners.get(id(obj), obj))
    base = getattr(adapter_for(obj), "native_base", type(obj))
    base.__delitem__(obj, index) if value is UNBOUND else base.__setitem__(obj, index, value)


@operations.contains.rule(object, Rank.OBJECT)
def _contains(trace: Trace, container: Any, item: Any) -> Any:
    item = size_as_number(item)
    tracking.use(trace, container, in_any_order=True)
    if method := python_method(trace, container, "__contains__"):
        return as_bool(operations.call(method, (item,), {}))
    if isinstance(container, str | bytes):
        return text.on_host(trace, operator.contains, [container, item], bool)
    if isinstance(item, Exact) and isinstance(container, range | tuple | list | set | frozenset):
        values: Any = (
            container if type(container) is range else tuple(operations.iterate(container))
        )
        if type(values) is range or all(type(value) in PLAIN for value in values):
            return apply_exactly(operator.contains, [values, item])
    is_hashed = isinstance(container, dict | set | frozenset | type({}.keys()))
    if is_hashed and not isinstance(item, Scalar):
        if isinstance(container, dict) and may_be_missing(dict.get(container, tracking.key(item))):
            return split(trace, dict.__getitem__(container, item), lambda v: v is not UNBOUND)
        trace.journal.check(container)
        trace.shadows.guard_keys(container, in_any_order=True)
        return tracking.key(item) in container
    if type(container) is range and not isinstance(item, Tracer | Scalar):
        return item in container
    if not iteration.is_iterable(container):
        return item in container
    if isinstance(container, Iterator) or is_users(type(container)):  # It stops at the first match.
        matches = (
            v is item or operations.binary("==", v, item) for v in operations.iterate(container)
        )
        return operations.call(any, (tracking.new(matches),), {})
    values = list(operations.iterate(container))
    if any(value is item for value in values) or not values:
        return bool(values)
    array = item.array if isinstance(item, Scalar) else item
    are_numbers = all(type(value) in NUMBERS or isinstance(value, Scalar) for value in values)
    is_one_number = type(item) in NUMBERS or (isinstance(array, Tracer) and array.size == 1)
    if are_numbers and is_one_number:
        tests = [operations.truth(operations.binary("==", item, value)) for value in values]
        return any(test is True for test in tests) or as_bool(functools.reduce(operator.or_, tests))
    return either(*(functools.partial(operations.binary, "==", v, item) for v in values))


@operations.length.rule(object, Rank.OBJECT)
def _length(trace: Trace, value: Any) -> Any:
    tracking.use(trace, value, in_any_order=True)
    if method := python_method(trace, value, "__len__"):
        return operations.call(method, (), {})
    if adapter_for(value):
        tracking.touch(trace, value, in_any_order=True)
    elif trace.shadows.is_outside(value):
        return query(trace, len, (value,))
    return len(value)
