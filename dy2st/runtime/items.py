"""Subscripts, `in`, and the methods of Python's containers."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    builtin_functions,
    calls,
    conditions,
    cut_arrays,
    free_sizes,
    growing_lists,
    iteration,
    library,
    numbers,
    numpy_indexing,
    objects,
    operators,
    text,
    variables,
)
from dy2st.staging.branches import raise_if, split
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import PYTHON, Trace
from dy2st.staging.trips import TripValue, apply_exactly, int_bounds
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe, package_of
from dy2st.state.stand_ins import (
    NUMBERS,
    PLAIN,
    UNBOUND,
    Choice,
    Cut,
    Deferred,
    NumpyArray,
    Symbol,
    force,
    may_be_missing,
)

_SEQUENCES = (list, tuple, deque, range, str)


def get_item(trace: Trace, obj: Any, index: Any) -> Any:
    if isinstance(obj, (*_SEQUENCES, dict)):
        index = free_sizes.as_number(trace, index)
    if isinstance(obj, Choice) or isinstance(index, Choice):
        return objects.for_each_choice(trace, [obj, index], functools.partial(get_item, trace))
    if tail_of(obj) is not None:
        return growing_lists.get_item(trace, obj, index)
    if isinstance(obj, Cut):
        return cut_arrays.get_item(trace, obj, index)
    if isinstance(obj, NumpyArray) or isinstance(trace.flavour(obj), jnp.dtype):
        return numpy_indexing.get_item(trace, obj, index)
    if isinstance(obj, jax.Array):
        return _array_item(trace, obj, index)
    if isinstance(obj, Symbol | Deferred):
        return text.on_host(trace, operator.getitem, [obj, index])
    if method := attributes.python_method(trace, obj, "__getitem__"):
        is_layer_list = isinstance(obj, Sequence) and package_of(method.__func__) == "flax"
        if is_layer_list and _is_traced_integer(index) and trace.flavour(index) is PYTHON:
            return _staged_item(trace, obj, list(iteration.iterate(trace, obj)), index)
        return calls.call(trace, method, (index,), {})
    if isinstance(obj, _SEQUENCES):
        return _sequence_item(trace, obj, index)
    if isinstance(obj, dict):
        return _dict_item(trace, obj, index, lambda key: _missing(trace, obj, key))
    return library.call_library(trace, operator.getitem, (obj, index), {}, numeric=False)


def _array_item(trace: Trace, array: Any, index: Any) -> Any:
    first = index[0] if type(index) is tuple and index else index
    rest = index[1:] if type(index) is tuple else ()
    if isinstance(first, TripValue) and not rest and array.ndim:
        bounds = int_bounds(first)
        if bounds and bounds[0] >= 0 and bounds[1] < array.shape[0]:
            take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
            return library.call_library(trace, take, (array, first, 0, False), {})
    if (window := _window(array, first)) and ... not in rest:
        array = library.call_library(trace, jax.lax.dynamic_slice_in_dim, (array, *window), {})
        index = (slice(None), *rest)
    return library.call_library(trace, operator.getitem, (array, index), {})


def _window(array: Any, index: Any) -> tuple[TripValue, int] | None:
    """The start and width of `array[i : i + width]`, if that is in range on every trip."""
    if not (isinstance(index, slice) and isinstance(index.start, TripValue) and index.step is None):
        return None
    starts, stops = int_bounds(index.start), int_bounds(index.stop)
    if not (starts and stops and array.ndim and starts[0] >= 0 and stops[1] <= array.shape[0]):
        return None
    width = apply_exactly(lambda start, stop: stop - start, [index.start, index.stop])
    return (index.start, width) if type(width) is int and width >= 0 else None


def _is_traced_integer(index: Any) -> bool:
    return isinstance(index, Tracer) and not index.shape and index.dtype.kind in "iub"


def _sequence_item(trace: Trace, obj: Any, index: Any) -> Any:
    if isinstance(index, TripValue) or _is_traced_integer(index):
        values = list(iteration.iterate(trace, obj))
        if isinstance(index, Tracer):
            return _staged_item(trace, obj, values, index)
        if all(type(value) in PLAIN for value in values):
            return apply_exactly(operator.getitem, [tuple(values), index])
    index = _plain_index(index)
    if adapter_for(obj):
        origin = trace.shadows.origins.get(id(obj))
        trace.journal.check(obj)
        trace.journal.last_read[id(obj)] = trace.journal.now()
        # An item that was there from the start is found again whatever the length is.
        if not (type(index) is int and origin and 0 <= index and index in origin.initial):
            objects.touch(trace, obj)
    result = obj[index]
    return (
        objects.new(result) if type(result) is list and isinstance(index, slice) else force(result)
    )


def _plain_index(index: Any) -> Any:
    if isinstance(index, slice):
        return slice(*map(_plain_index, (index.start, index.stop, index.step)))
    return index.concrete() if isinstance(index, Symbol) else index


def _checked_position(trace: Trace, size: int, index: Any, fail: Callable[[], Any]) -> Any:
    position = index.astype(int)
    if not size:
        fail()
    raise_if(trace, (position < -size) | (position >= size), fail)
    return jnp.clip(jnp.where(position < 0, position + size, position), 0, size - 1)


def _staged_item(trace: Trace, obj: Any, values: list[Any], index: Any) -> Any:
    position = _checked_position(
        trace, len(values), index, lambda: get_item(trace, obj, len(values))
    )
    kinds = set(map(type, values))
    if len(kinds) == 1 and (kind := kinds.pop()) in NUMBERS and all(abs(v) < 2**31 for v in values):
        return numbers.as_number(trace, jnp.asarray(values)[position], kind)
    return split(trace, Choice(position, values), lambda value: value)


def _dict_item(trace: Trace, obj: Any, key: Any, missing: Callable[[Any], Any]) -> Any:
    if isinstance(key, TripValue):
        table = dict(objects.opened(trace, obj))
        if all(type(value) in PLAIN for value in table.values()):
            return apply_exactly(table.__getitem__, [key])
    if trace.flavour(key) is PYTHON:
        keys = [k for k in iteration.iterate(trace, obj) if isinstance(k, NUMBERS)]
        tag = jnp.argmax(jnp.stack([*(key == k for k in keys), jnp.asarray(True)]))
        options = [*(force(obj[k]) for k in keys), UNBOUND]
        return split(trace, Choice(tag, options), lambda v: missing(key) if v is UNBOUND else v)
    key, holder = objects.key(key), trace.journal.owners.get(id(obj), obj)
    trace.journal.check(holder)

    def absent() -> Any:
        trace.shadows.guard_keys(holder)
        return missing(key)

    return variables.bound(trace, dict.get(obj, key, UNBOUND), absent)


def _missing(trace: Trace, obj: Any, key: Any) -> Any:
    if method := attributes.python_method(trace, obj, "__missing__"):
        return calls.call(trace, method, (key,), {})
    if (factory := force(getattr(obj, "default_factory", None))) is None:
        raise KeyError(key)
    value = calls.call(trace, factory, (), {})
    _store(trace, obj, key, value)
    return value


def set_item(trace: Trace, obj: Any, index: Any, value: Any) -> None:
    """Assign an item, or with `UNBOUND`, delete it."""
    given = () if value is UNBOUND else (value,)
    if isinstance(obj, Choice) or isinstance(index, Choice):
        objects.for_each_choice(trace, [obj, index], lambda o, i: set_item(trace, o, i, value))
    elif tail_of(obj) is not None:
        growing_lists.set_item(trace, obj, index, value)
    elif isinstance(obj, NumpyArray) and given:
        numpy_indexing.set_item(trace, obj, index, value)
    elif method := attributes.python_method(trace, obj, "__setitem__" if given else "__delitem__"):
        calls.call(trace, method, (index, *given), {})
    elif isinstance(obj, dict | list | deque):
        _store(trace, obj, index, value)
    else:
        function = operator.setitem if given else operator.delitem
        library.call_library(trace, function, (obj, index, *given), {}, numeric=False)


def _store(trace: Trace, obj: Any, index: Any, value: Any = UNBOUND) -> None:
    if isinstance(obj, dict):
        index = objects.key(index)
        trace.shadows.guard_keys(obj)
        if may_be_missing(dict.get(obj, index)):
            if value is UNBOUND or next(reversed(obj)) != index:  # Its place is uncertain.
                raise Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))
    elif _is_traced_integer(index) and value is not UNBOUND:
        size = builtin_functions.length(trace, obj)
        position = _checked_position(trace, size, index, lambda: obj.__setitem__(size, value))
        split(trace, Choice(position, range(size)), lambda at: _store(trace, obj, at, value))
        return
    else:
        objects.touch(trace, obj)
        index = _plain_index(index)
        if isinstance(index, slice) and value is not UNBOUND:
            value = list(iteration.iterate(trace, value))
    trace.journal.before_write(trace.journal.owners.get(id(obj), obj))
    base = getattr(adapter_for(obj), "native_base", type(obj))
    base.__delitem__(obj, index) if value is UNBOUND else base.__setitem__(obj, index, value)


def contains(trace: Trace, container: Any, item: Any) -> Any:
    item = free_sizes.as_number(trace, item)
    if method := attributes.python_method(trace, container, "__contains__"):
        return conditions.as_bool(trace, calls.call(trace, method, (item,), {}))
    if tail_of(container) is not None:
        return growing_lists.contains(trace, container, item)
    if isinstance(container, jax.Array | NumpyArray):
        equal = operators.binary("==", container, item)
        return conditions.as_bool(trace, library.call_library(trace, jnp.any, (equal,), {}))
    if isinstance(container, str | bytes | Symbol | Deferred):
        return text.on_host(trace, operator.contains, [container, item], bool)
    if isinstance(item, Symbol) and isinstance(container, range | tuple | list | set | frozenset):
        values: Any = (
            container if type(container) is range else tuple(iteration.iterate(trace, container))
        )
        if type(values) is range or all(type(value) in PLAIN for value in values):
            return apply_exactly(operator.contains, [values, item])
    is_hashed = isinstance(container, dict | set | frozenset | type({}.keys()))
    if is_hashed and trace.flavour(item) is None:
        if isinstance(container, dict) and may_be_missing(dict.get(container, objects.key(item))):
            return split(trace, dict.__getitem__(container, item), lambda v: v is not UNBOUND)
        trace.journal.check(container)
        trace.shadows.guard_keys(container)
        return objects.key(item) in container
    if type(container) is range and not isinstance(item, Tracer):
        return item in container
    if not iteration.is_iterable(container):
        return item in container
    values = list(iteration.iterate(trace, container))
    if any(value is item for value in values) or not values:
        return bool(values)
    if isinstance(item, Tracer) and item.size == 1 and all(type(v) in NUMBERS for v in values):
        return conditions.as_bool(
            trace, functools.reduce(operator.or_, [item == v for v in values])
        )
    return conditions.either(*(functools.partial(operators.binary, "==", v, item) for v in values))


_REORDERING = {"pop", "popleft", "popitem", "insert", "clear", "reverse", "rotate", "move_to_end"}
_EXTENDING = {"extend", "extendleft", "__iadd__"}


def call_method(
    trace: Trace, function: Any, obj: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A built-in method of a container. It reads only as much as the method does."""
    name, holder = function.__name__, trace.journal.owners.get(id(obj), obj)
    if tail_of(obj) is not None and not kwargs:
        if method := growing_lists.METHODS.get((name, len(args))):
            return method(trace, obj, *args)
        if name in _EXTENDING and len(args) == 1:
            if tail_of(args[0]) is not None:
                growing_lists.extend(trace, obj, args[0])
            else:
                for item in list(iteration.iterate(trace, args[0])):
                    growing_lists.append(trace, obj, item)
            return obj if name == "__iadd__" else None
    if isinstance(obj, dict) and args and not kwargs:
        if name == "get":
            return _dict_item(trace, obj, args[0], lambda _: args[1] if args[1:] else None)
        if name == "__getitem__":
            return _dict_item(trace, obj, args[0], lambda key: _missing(trace, obj, key))
        if name in ("pop", "setdefault", "move_to_end"):
            args = (objects.key(args[0]), *args[1:])
    if name in ("__setitem__", "__delitem__") and not isinstance(obj, tuple):
        return _store(trace, obj, *args)
    if name in ("keys", "values", "items", "copy"):
        (objects.touch if name == "keys" else objects.opened)(trace, obj)
        return objects.new(function(obj, *args, **kwargs))
    if name in _EXTENDING and len(args) == 1:
        if type(obj) is list and tail_of(args[0]) is not None:
            objects.touch(trace, obj)
            trace.journal.before_write(obj)
            return function(obj, growing_lists.copy(trace, args[0]))
        args = (list(iteration.iterate(trace, args[0])),)
    elif name == "update" and isinstance(obj, dict) and all(isinstance(a, dict) for a in args):
        args = tuple(objects.opened(trace, arg) for arg in args)
    elif name in _REORDERING and isinstance(obj, list | deque):
        args = (*map(_plain_index, args[:1]), *args[1:])
    elif name not in (*_REORDERING, "append", "appendleft", "setdefault") or isinstance(obj, set):
        args = tuple(map(objects.key, args)) if name in ("add", "discard") else args
        return library.call_library(trace, function, (obj, *args), kwargs, numeric=False)
    if not (isinstance(obj, list) and name in ("append", *_EXTENDING)):
        objects.touch(trace, obj)
    trace.journal.before_write(holder)
    result = function(obj, *args, **kwargs)
    return tuple(map(force, result)) if name == "popitem" else force(result)
