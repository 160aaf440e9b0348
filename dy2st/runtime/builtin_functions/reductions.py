"""`min`, `max`, `sum`, `any` and `all`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir.arrays import has_kind
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.size import is_bounded
from dy2st.runtime.builtin_functions import folds
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds import bounded_lists, ordering, tables
from dy2st.runtime.kinds.histories import History
from dy2st.runtime.objects import iteration
from dy2st.runtime.objects.indexed import as_indexed
from dy2st.runtime.objects.logic import choose
from dy2st.staging.branches import branch, land, pick, run_steps
from dy2st.staging.exits import RETURN, Jump
from dy2st.staging.trace import Trace
from dy2st.staging.trips import apply_exactly
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList, tail_of
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED
from dy2st.values.plain import NUMBERS, UNBOUND
from dy2st.values.scalars import FreeSize, Scalar, as_number, is_exact, with_free_sizes


@handles(min, max)
def _extreme(
    which: Any, trace: Trace, /, *args: Any, key: Any = None, default: Any = UNBOUND
) -> Any:
    if not args or (args[1:] and default is not UNBOUND):
        return DECLINED
    if not args[1:] and key is None and _is_searched_at_once(args[0]):
        return _extreme_of_vector(which, args[0], default)
    if not args[1:]:
        values = args[0] if key is not None else folds.collected(trace, args[0])
        args = (tables.listed(trace, values, in_any_order=key is None),)
        if key is None and (history := History.of(trace, args[0])):
            args = (history.condensed(which) or args[0],)
    if not args[1:] and tail_of(args[0]) is not None:
        return _extreme_of_bounded(which, trace, args[0], key, default)

    def with_key(value: Any) -> tuple[Any, Any]:
        return value if key is None else operations.call(key, (value,), {}), value

    def better(best: tuple[Any, Any], pair: tuple[Any, Any]) -> Any:
        is_better = operations.binary("<" if which is min else ">", pair[0], best[0])
        test = operations.truth(is_better)
        if isinstance(test, Tracer) and all(map(_is_a_number, (*pair, *best))):
            return pick(trace, test, pair, best)
        return choose(test, lambda: pair, lambda: best)

    find = folds.long_arrays if key is None else folds.long_items
    if not args[1:] and (items := find(trace, args[0])):
        return folds.fold(items, better, prepare=with_key)[1]
    pairs = [*map(with_key, args if args[1:] else operations.iterate(args[0]))]
    values = [value for _, value in pairs]
    if not values:
        return which(()) if default is UNBOUND else default
    if key is None and all(map(is_exact, values)):
        return apply_exactly(which, values) if values[1:] else values[0]
    if key is None and all(type(value) in (int, FreeSize) for value in values):
        sizes = [value if type(value) is int else value.size for value in values]
        extreme = jax.core.min_dim if which is min else jax.core.max_dim
        return with_free_sizes(functools.reduce(extreme, sizes))
    return functools.reduce(better, pairs)[1]


def _is_a_number(value: object) -> bool:
    is_array = isinstance(value, Tracer) and not value.shape
    return is_array or isinstance(value, Scalar) or type(value) in NUMBERS


def _extreme_of_bounded(which: Any, trace: Trace, items: Any, key: Any, default: Any) -> Any:
    def find() -> Any:
        if key is None and type(tail_of(items)) is BoundedList:
            return bounded_lists.extreme(trace, which, items)
        return ordering.extreme(trace, items, key, is_max=which is max)

    return choose(items, find, lambda: which(()) if default is UNBOUND else default)


def _vector_of_numbers(value: Any) -> jax.Array | None:
    data = value.data if isinstance(value, NumpyArray) else value
    return data if isinstance(data, Tracer) and data.ndim == 1 and has_kind(data, "iuf") else None


def _is_bounded_vector(value: Any) -> bool:
    return (data := _vector_of_numbers(value)) is not None and is_bounded(data.shape)


def _is_searched_at_once(value: Any) -> bool:
    data = _vector_of_numbers(value)
    return data is not None and (is_bounded(data.shape) or _is_long_vector(data))


def _call(vector: Any, name: str, **options: Any) -> Any:
    """The function of that name from the vector's own library."""
    module = np if isinstance(vector, NumpyArray) else jnp
    return operations.call(getattr(module, name), (vector,), options)


def _extreme_of_vector(which: Any, vector: Any, default: Any) -> Any:
    def find() -> Any:
        found = _call(vector, f"nan{which.__name__}")
        if not has_kind(vector, "f"):
            return found
        # Python keeps the first of 0.0 and -0.0, and never moves on to a NaN or away from one.
        first = operations.get_item(vector, 0)
        is_found = operations.binary("==", vector, found)
        is_kept = operations.binary("&", is_found, operations.binary("==", first, first))
        return operations.get_item(vector, _call(is_kept, "argmax"))

    has_items = operations.binary(">", operations.length(vector), 0)
    return choose(has_items, find, lambda: which(()) if default is UNBOUND else default)


def _is_long_vector(value: Any) -> bool:
    return isinstance(value, Tracer) and value.ndim == 1 and value.shape[0] > 16


@handles(sum)
def _sum(trace: Trace, values: Any, /, start: Any = 0) -> Any:
    if type(start) is int and not start and (history := History.of(trace, values)):
        values = history.condensed(sum) or values
    if tail_of(values := tables.listed(trace, values)) is not None:
        total = operations.binary("+", start, bounded_lists.total(trace, values))
        return choose(values, lambda: total, lambda: start)
    is_inexact = (data := _vector_of_numbers(values)) is not None and has_kind(data, "f")
    if is_inexact and _is_long_vector(values) and any(jax.typeof(values).sharding.spec):
        return operations.binary("+", start, values.sum())  # A loop could not index it.
    if is_inexact and _is_searched_at_once(values) and (items := as_indexed(values)):
        return folds.fold(items, functools.partial(operations.binary, "+"), start)  # In order.
    if _is_bounded_vector(values) and type(start) is int and not start:
        total = _call(values, "sum", dtype=values.dtype)
        return choose(operations.length(values), lambda: total, lambda: start)
    return folds.combined(trace, "+", values, start, sum)


@handles(any, all)
def _search(which: Any, trace: Trace, values: Any, /) -> Any:
    data, wanted = values.data if isinstance(values, NumpyArray) else values, which is any
    if tail_of(values) is not None:
        data = bounded_lists.filled(bounded_lists.scalars(trace, values), not wanted)
    if isinstance(data, Tracer) and data.ndim == 1:
        return as_number(data.any() if wanted else data.all(), bool)

    def step(value: Any) -> Jump | None:
        test = operations.truth(value)
        if isinstance(test, bool):
            return Jump(RETURN, wanted) if test is wanted else None
        arms = [lambda: Jump(RETURN, wanted), lambda: None]
        return branch(trace, test, *(arms if wanted else arms[::-1]))  # type: ignore[arg-type]

    def search() -> Jump | None:
        with iteration.owned_items(trace, values) as items:
            jump = run_steps(trace, (functools.partial(step, value) for value in items))
        return jump or Jump(RETURN, not wanted)

    jump = land(trace, search, RETURN)
    return jump and jump.value
