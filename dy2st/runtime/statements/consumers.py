"""A generator expression that a built-in function uses up at once, such as `sum(x for ...)`."""

import builtins
import math
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.indexed import IndexedIterator, as_indexed
from dy2st.runtime.statements.emitters import can_emit
from dy2st.runtime.statements.loop_trips import ROLL_FROM
from dy2st.staging.trace import current
from dy2st.state.provenance import is_users
from dy2st.values.scalars import Number


def consume(
    function: Any,
    name: str,
    has_condition: bool,
    items: object,
    generator: Callable[[object], object],
    loop: Callable[[object, tuple[object, ...]], object],
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    """`function(generator(items), *args, **kwargs)`, or `loop` if that can be staged or rolled."""
    is_known = function is (math.prod if name == "prod" else vars(builtins)[name])
    # Such a key is called between the items, and may read what making them has changed.
    takes_turns = is_known and name in ("min", "max") and "key" in kwargs and _runs_code(items)
    if not (current() and is_known and not takes_turns and (has_condition or _is_long(items))):
        return callee(function)(generator(items), *args, **kwargs)
    result = loop(items, args)
    takes_a_list = function in (min, max, sorted, tuple)
    return callee(function)(result, *args, **kwargs) if takes_a_list else result


def _runs_code(items: object) -> bool:
    if isinstance(items, IndexedIterator):
        return items.indexed.has_effects
    return isinstance(items, GeneratorType | map | filter) or is_users(type(items))


def _is_long(items: object) -> bool:
    if can_emit(items):
        return True
    count = indexed.count if (indexed := as_indexed(items)) else 0
    return isinstance(count, Number) or (type(count) is int and count >= ROLL_FROM)


def exhausted(default: tuple[object, ...]) -> object:
    """What `next` does at the end."""
    return next(iter(()), *default)
