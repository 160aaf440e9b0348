"""Python's built-in functions on traced values. A handler may decline with `UNHANDLED`."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.graph.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    calls,
    conditions,
    free_sizes,
    growing_lists,
    iteration,
    numbers,
    objects,
    operators,
    probes,
    reporting,
    text,
)
from dy2st.staging.branches import branch, land, raise_if, run_steps
from dy2st.staging.exits import RETURN, Jump, Raised
from dy2st.staging.regions import advance
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import PYTHON, Trace
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import is_users
from dy2st.state.stand_ins import (
    ARITHMETIC,
    ORDERINGS,
    PLAIN,
    UNBOUND,
    Cut,
    Deferred,
    Marker,
    NumpyArray,
    Symbol,
)

UNHANDLED = Marker("UNHANDLED")
HANDLERS: dict[Any, Callable[..., Any]] = {}


def handler_for(function: Any) -> Callable[..., Any] | None:
    return HANDLERS.get(function) if type(function) in (type, type(len)) else None


def _handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """With several functions, the handler is told which one was called."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        for function in functions:
            bound = functools.partial(handler, function) if functions[1:] else handler
            HANDLERS[function] = functools.partial(_if_arguments_fit, bound)
        return handler

    return register


def _if_arguments_fit(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return handler(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return UNHANDLED  # Python's own function then gives the right message.


@_handles(print)
def _print(trace: Trace, /, *values: Any, **options: Any) -> Any:
    return reporting.print_(trace, *values, **options)


@_handles(len)
def length(trace: Any, value: Any, /) -> Any:
    if isinstance(value, iteration.Indexed):
        return value.count
    if tail_of(value) is not None:
        return growing_lists.length(trace, value)
    if isinstance(value, Cut):
        value.concrete()
    if isinstance(value, NumpyArray | Tracer):
        data = value.data if isinstance(value, NumpyArray) else value
        return data.shape[0] if data.ndim else len(probes.dummy(trace, value))
    if isinstance(value, Symbol | Deferred):
        return text.on_host(trace, len, [value], int)
    if method := attributes.python_method(trace, value, "__len__"):
        return calls.call(trace, method, (), {})
    if adapter_for(value):
        objects.touch(trace, value)
    elif trace.shadows.is_outside(value):
        return calls.query(trace, len, (value,))
    return len(value)


@_handles(range)
def _range(trace: Trace, /, *args: Any) -> Any:
    bounds = [numbers.index(trace, arg) for arg in args]
    if not 0 < len(bounds) < 4 or all(type(bound) is int for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, Tracer):
        raise_if(trace, step == 0, lambda: ValueError("range() arg 3 must not be zero"))
    if not any(isinstance(bound, Tracer) for bound in bounds):
        count = apply_exactly(lambda *b: len(range(*b)), [start, stop, step])
    else:
        range(0, 1, probes.dummy(trace, step))
        first, last, stride = map(numbers.staged, (start, stop, step))
        trips = last - first if type(stride) is int and stride == 1 else -((first - last) // stride)
        count = numbers.as_number(trace, jnp.maximum(trips, 0), int)
    return objects.new(iteration.Range(start, step, count))


def _taken_whole(trace: Trace, value: Any) -> "iteration.Indexed | None":
    if isinstance(value, iteration.IndexedIterator) and not value.running:
        advance(trace, value, "an iterator")
        trace.journal.spoil(value, Refusal(Reason.ITERATOR, "an iterator that another one wraps"))
    return iteration.as_indexed(value)


@_handles(itertools.count)
def _count(trace: Trace, /, start: Any = 0, step: Any = 1) -> Any:
    return objects.new(iteration.IndexedIterator(iteration.Range(start, step, None)))


@_handles(enumerate)
def _enumerate(trace: Trace, /, iterable: Any, start: Any = 0) -> Any:
    return _zip(trace, _count(trace, numbers.index(trace, start)), iterable)


@_handles(zip)
def _zip(trace: Trace, /, *iterables: Any, strict: bool = False) -> Any:
    parts = [part for part in map(iteration.as_indexed, iterables) if part]
    counts = [part.count for part in parts]
    fits = not strict or (all(type(count) is int for count in counts) and len(set(counts)) == 1)
    is_distinct = len({id(i) for i in iterables if isinstance(i, Iterator)}) == sum(
        isinstance(i, Iterator) for i in iterables
    )
    if parts and len(parts) == len(iterables) and fits and is_distinct:
        for iterable in iterables:
            _taken_whole(trace, iterable)
        return objects.new(iteration.IndexedIterator(iteration.Zipped(trace, parts)))
    return objects.new(zip(*(iteration.iterate(trace, i) for i in iterables), strict=strict))


@_handles(reversed)
def _reversed(trace: Trace, value: Any, /) -> Any:
    if not isinstance(value, Iterator) and (indexed := iteration.as_indexed(value)):
        return objects.new(iteration.IndexedIterator(iteration.Reversed(indexed)))
    if type(value) in (list, tuple):
        return objects.new(reversed(objects.opened(trace, value)))
    return UNHANDLED


@_handles(map)
def _map(trace: Trace, function: Any, /, *iterables: Any) -> Any:
    return objects.new(
        map(calls.callee(function), *(iteration.iterate(trace, i) for i in iterables))
    )


@_handles(iter)
def _iter(trace: Trace, value: Any, /) -> Any:
    if method := attributes.python_method(trace, value, "__iter__"):
        return calls.call(trace, method, (), {})
    return value if isinstance(value, Iterator) else objects.new(iteration.iterate(trace, value))


@_handles(next)
def _next(trace: Trace, iterator: Any, default: Any = UNBOUND, /) -> Any:
    try:
        return iteration.next_item(trace, iterator)
    except StopIteration:
        if default is UNBOUND:
            raise
        return default


@_handles(list, tuple)
def _collect(kind: Any, trace: Trace, value: Any = (), /) -> Any:
    if tail_of(value) is not None and kind is list:
        return growing_lists.copy(trace, value)
    if type(value) is list and kind is list:
        objects.touch(trace, value)
        return objects.new(value.copy())  # What has not been read stays so.
    result = kind(iteration.iterate(trace, value))
    return objects.new(result) if kind is list else result


@_handles(dict)
def _dict(trace: Trace, source: Any = (), /, **more: Any) -> Any:
    if hasattr(type(source), "keys"):
        return objects.new(dict(objects.mapping(source), **more))
    pairs = (list(iteration.unpack(pair)) for pair in iteration.iterate(trace, source))
    return objects.new(dict(((objects.key(p[0]), *p[1:]) for p in pairs), **more))


@_handles(min, max)
def _extreme(
    which: Any, trace: Trace, /, *args: Any, key: Any = None, default: Any = UNBOUND
) -> Any:
    if not args or (args[1:] and default is not UNBOUND):
        return UNHANDLED
    if not args[1:] and key is None and default is UNBOUND and tail_of(args[0]) is not None:
        return growing_lists.extreme(trace, which, args[0])
    if not args[1:] and key is None and _is_long_vector(args[0]):
        vector = args[0]  # Python never moves on to a NaN, nor away from one.
        found = (jnp.nanmin if which is min else jnp.nanmax)(vector)
        return jnp.where(jnp.isnan(vector[0]), vector[0], found)
    values = args if args[1:] else list(iteration.iterate(trace, args[0]))
    if key is None and values and all(map(numbers.is_exact, values)):
        return apply_exactly(which, values) if values[1:] else values[0]
    if key is None and any(map(free_sizes.is_free, values)):
        if all(free_sizes.is_free(value) or type(value) is int for value in values):
            return functools.reduce(jax.core.min_dim if which is min else jax.core.max_dim, values)
    if not values:
        return which(()) if default is UNBOUND else default
    pairs = [
        (value if key is None else calls.call(trace, key, (value,), {}), value) for value in values
    ]
    best = pairs[0]
    for pair in pairs[1:]:
        is_better = operators.binary("<" if which is min else ">", pair[0], best[0])
        best = conditions.choose(is_better, lambda: pair, lambda: best)  # noqa: B023
    return best[1]


def _is_long_vector(value: Any) -> bool:
    return isinstance(value, Tracer) and value.ndim == 1 and value.shape[0] > 16


@_handles(sum)
def _sum(trace: Trace, values: Any, /, start: Any = 0) -> Any:
    if tail_of(values) is not None:
        total = operators.binary("+", start, growing_lists.total(trace, values))
        return conditions.choose(length(trace, values) > 0, lambda: total, lambda: start)
    if _is_long_vector(values) and values.dtype.kind == "f":
        return operators.binary("+", start, values.sum())
    terms = list(iteration.iterate(trace, values))
    if all(type(term) in PLAIN for term in (start, *terms)):
        return sum(terms, start)
    return functools.reduce(functools.partial(operators.binary, "+"), terms, start)


@_handles(any, all)
def _search(which: Any, trace: Trace, values: Any, /) -> Any:
    data, wanted = values.data if isinstance(values, NumpyArray) else values, which is any
    if tail_of(values) is not None:
        data = growing_lists.filled(growing_lists.scalars(trace, values), not wanted)
    if isinstance(data, Tracer) and data.ndim == 1:
        return numbers.as_number(trace, data.any() if wanted else data.all(), bool)

    def step(value: Any) -> Jump | None:
        test = conditions.truth(trace, value)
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


@_handles(abs)
def _abs(trace: Trace, value: Any, /) -> Any:
    return operators.unary("abs", value)


@_handles(bool)
def _bool(trace: Trace, value: Any = False, /) -> Any:
    if isinstance(value, Symbol):
        return apply_exactly(bool, [value])
    return conditions.as_bool(trace, value)


@_handles(int, float, complex)
def _convert(kind: Any, trace: Trace, value: Any = 0, /) -> Any:
    if kind is int and free_sizes.is_free(value):
        return value
    value = free_sizes.as_number(trace, value)
    if isinstance(value, Tracer | NumpyArray):
        return numbers.convert(trace, kind, value)
    if numbers.is_exact(value):
        return apply_exactly(kind, [value])
    if method := attributes.python_method(trace, value, f"__{kind.__name__}__"):
        return calls.call(trace, method, (), {})
    return UNHANDLED


@_handles(operator.index)
def _index(trace: Trace, value: Any, /) -> Any:
    return numbers.index(trace, value)


@_handles(round)
def _round(trace: Trace, /, number: Any, ndigits: Any = None) -> Any:
    flavour = trace.flavour(number)
    if flavour is PYTHON or (flavour is not None and ndigits is None):
        return numbers.round_(trace, number, ndigits)
    return UNHANDLED


@_handles(divmod)
def _divmod(trace: Trace, left: Any, right: Any, /) -> Any:
    if is_users(type(left)) or is_users(type(right)):
        return UNHANDLED
    return operators.binary("//", left, right), operators.binary("%", left, right)


@_handles(pow)
def _pow(trace: Trace, base: Any, exponent: Any, /) -> Any:
    return operators.binary("**", base, exponent)


@_handles(str, repr, ascii, format)
def _show(function: Any, trace: Trace, value: Any, /, *spec: Any) -> Any:
    return (
        UNHANDLED if spec and function is not format else text.show(trace, function, value, *spec)
    )


@_handles(type)
def type_(trace: Trace, value: Any, /) -> Any:
    if isinstance(value, NumpyArray):
        return np.ndarray
    if isinstance(value, iteration.Indexed):
        return range
    is_stand_in = isinstance(value, Tracer | Symbol | Deferred | Cut) or free_sizes.is_free(value)
    return type(probes.dummy(trace, value) if is_stand_in else value)


@_handles(isinstance)
def _isinstance(trace: Trace, value: Any, kinds: Any, /) -> bool:
    if isinstance(value, Tracer) and trace.flavour(value) is None and kinds is jax.Array:
        return True
    if isinstance(value, NumpyArray | iteration.Indexed):
        return isinstance(np.zeros(0) if isinstance(value, NumpyArray) else range(0), kinds)
    is_stand_in = isinstance(value, Tracer | Symbol | Deferred | Cut) or free_sizes.is_free(value)
    return isinstance(probes.dummy(trace, value) if is_stand_in else value, kinds)


@_handles(callable)
def _callable(trace: Trace, value: Any, /) -> bool:
    return callable(value)


@_handles(super, slice)
def _plain_call(function: Any, trace: Trace, /, *args: Any) -> Any:
    return function(*args) if args else UNHANDLED


@_handles(getattr)
def _getattr(trace: Trace, obj: Any, name: Any, default: Any = UNBOUND, /) -> Any:
    get = functools.partial(attributes.get_attribute, trace, obj, _name(name))
    return get() if default is UNBOUND else _or_default(trace, get, default)


@_handles(hasattr)
def _hasattr(trace: Trace, obj: Any, name: Any, /) -> Any:
    return _or_default(
        trace, lambda: (attributes.get_attribute(trace, obj, _name(name)), True)[1], False
    )


def _name(name: Any) -> str:
    name = objects.key(name)
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return name


def _or_default(trace: Trace, get: Callable[[], Any], default: Any) -> Any:
    def attempt() -> Jump:
        start = trace.journal.now()
        try:
            value = get()
        except AttributeError:
            value = default
        for exit in trace.parked_since(start):
            if isinstance(exit.kind, Raised) and issubclass(exit.kind.type, AttributeError):
                exit.kind, exit.value = RETURN, default
        return Jump(RETURN, value)

    jump = land(trace, attempt, RETURN)
    return jump.value if jump else None


@_handles(setattr, delattr)
def _setattr(function: Any, trace: Trace, obj: Any, name: Any, value: Any = UNBOUND, /) -> Any:
    if (value is UNBOUND) is not (function is delattr):
        return UNHANDLED
    return attributes.set_attribute(trace, obj, _name(name), value)


@_handles(vars)
def _vars(trace: Trace, obj: Any, /) -> Any:
    return (
        attributes.get_attribute(trace, obj, "__dict__") if hasattr(obj, "__dict__") else vars(obj)
    )


def _operator(symbol: str, trace: Trace, left: Any, right: Any, /) -> Any:
    return operators.binary(symbol, left, right)


for _symbol, _method in (ARITHMETIC | ORDERINGS).items():
    _handles(getattr(operator, f"__{_method}__"))(functools.partial(_operator, _symbol))
