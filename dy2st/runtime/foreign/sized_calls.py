"""Other ways to make a library call that failed on a traced number or on a bounded array."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax

from dy2st.errors import Escape
from dy2st.ir.arrays import has_kind
from dy2st.ir.sizes import origins
from dy2st.ir.sizes.functions import REPLACEMENTS
from dy2st.runtime.objects.sizes import Rooms, as_size, is_traced_integer
from dy2st.staging.trace import Trace, current
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Args, Kwargs

Call = Callable[[Any, Args, Kwargs], Any]

_MAX_INTEGERS = 4


def by_replacement(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result of dy2st's own version of the function, or `DECLINED`."""
    if not any(function is known for known in REPLACEMENTS):
        return DECLINED
    try:
        return call(_replacing(function), args, kwargs)
    except Escape:
        return DECLINED


@functools.cache
def _replacing(function: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        """On examples it is the original, so that errors are that one's."""
        if trace := current():
            return REPLACEMENTS[function](trace.sizes, *args, **kwargs)
        return function(*args, **kwargs)

    return replacement


def by_sizes(trace: Trace, call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result with sizes in place of traced integers, or `DECLINED`.

    Nothing says which arguments are shapes, so the fewest that let the call succeed are taken.
    """
    given = dict[int | str, Any](enumerate(args)) | kwargs
    places = [place for place, value in given.items() if _holds_integer(value)][:_MAX_INTEGERS]
    for chosen in _subsets(places):
        rooms = Rooms(trace)
        new = given | {place: _as_shape(rooms, given[place]) for place in chosen}
        try:
            result = call(
                function, tuple(new[at] for at in range(len(args))), {k: new[k] for k in kwargs}
            )
        except Escape:
            continue
        rooms.check()
        return result
    return DECLINED


def _subsets(places: list[int | str]) -> Iterator[tuple[int | str, ...]]:
    counts = range(1, len(places) + 1)
    return itertools.chain.from_iterable(itertools.combinations(places[::-1], n) for n in counts)


def _holds_integer(value: object) -> bool:
    if type(value := force(value)) in (tuple, list):
        return any(map(_holds_integer, value))
    return is_traced_integer(value) or _constant_shape(value) is not None


def _constant_shape(value: object) -> tuple[int, ...] | None:
    """What `jnp` computed from constants, as in `reshape(jnp.array(x.shape) // 2)`."""
    is_short = isinstance(value, jax.core.Tracer) and value.ndim == 1 and has_kind(value, "i")
    constant = origins.constant_value(value) if is_short else None
    return None if constant is None else tuple(map(operator.index, constant))


def _as_shape(rooms: Rooms, value: Any) -> Any:
    if type(value := force(value)) in (tuple, list):
        return tuple(_as_shape(rooms, item) for item in value)
    return _constant_shape(value) or rooms.limited(as_size(rooms.trace, value))
