"""Operators on Python's own values and the user's objects."""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.foreign import library
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.logic import all_at_once, both, not_
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging import promotions
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import has_default
from dy2st.state.provenance import is_boxed, is_users
from dy2st.values import operations
from dy2st.values.lazy import Lazy, force, same
from dy2st.values.operations import (
    ARITHMETIC,
    DECLINED,
    DIVISIONS,
    METHOD_NAMES,
    OPERATORS,
    UNARY,
    UNARY_OPERATORS,
    Rank,
    not_in_place,
)
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, Number, NumpyScalar, Scalar, is_exact

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_SHARED_INTEGERS = range(-5, 257)
_CONTAINERS = (list, tuple, dict)


def binary(symbol: str, left: Any, right: Any) -> Any:
    """The hook for an operator, which spares plain operands the table."""
    if type(left) in PLAIN and type(right) in PLAIN:
        return OPERATORS[symbol](left, right)
    return operations.binary(symbol, left, right)


@operations.binary.afterwards
def _after_binary(trace: Trace, result: Any, symbol: str, left: Any, right: Any) -> None:
    if symbol[0] in "+-" and isinstance(right, Tracer | NumpyScalar):
        trace.merges.sums[id(result)] = result
    if symbol in METHOD_NAMES:
        promotions.follow(trace, OPERATORS[symbol], result, left, right)
    if isinstance(result, Tracer) and not_in_place(symbol) in DIVISIONS:
        promotions.note_division(trace, left, right)


@operations.unary.afterwards
def _after_unary(trace: Trace, result: Any, symbol: str, value: Any) -> None:
    promotions.follow(trace, UNARY_OPERATORS[symbol], result, value)


@operations.binary.rule(Lazy, Rank.PLAIN)
def _on_unread(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    return operations.binary(symbol, force(left), force(right))


@operations.unary.rule(Lazy, Rank.PLAIN)
def _unary_on_unread(trace: Trace, symbol: str, value: Lazy) -> Any:
    return operations.unary(symbol, force(value))


@operations.binary.rule(object, Rank.IDENTITY)
def _of_any_values(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if type(left) in PLAIN and type(right) in PLAIN:
        return OPERATORS[symbol](left, right)
    if symbol in ("==", "!=", "in", "not in"):  # Containers take an item to equal itself.
        trace.journal.need_original(left)
        trace.journal.need_original(right if symbol in METHOD_NAMES else None)
    if symbol not in METHOD_NAMES:
        result = _is(trace, left, right) if "is" in symbol else operations.contains(right, left)
        return not_(result) if "not" in symbol else result
    if is_users(type(left)) or is_users(type(right)):
        return _user_defined(trace, METHOD_NAMES[symbol], left, right)
    return DECLINED


@operations.binary.rule((Number, Exact), Rank.USERS - 1)
def _with_a_subclass(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    """A number such as an `IntEnum`'s member computes as its base does, but for its own methods."""
    a, b = (_as_its_base(symbol, operand) for operand in (left, right))
    return DECLINED if a is left and b is right else operations.binary(symbol, a, b)


def _as_its_base(symbol: str, value: Any) -> Any:
    cls, name = type(value), METHOD_NAMES[not_in_place(symbol)]
    base: Any = next((kind for kind in (int, float, complex) if issubclass(cls, kind)), None)
    if base is None or cls in PLAIN:
        return value
    methods = [f"__{n}__" for n in (name, _MIRRORED.get(name, "r" + name))]
    is_inherited = all(getattr(cls, m, None) is getattr(base, m, None) for m in methods)
    return base.__pos__(value) if is_inherited else value


@operations.binary.rule(object, Rank.OBJECT)
def _by_their_library(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    operands = left, right
    if symbol in ("==", "!=") and not any(hasattr(operand, "dtype") for operand in operands):
        for operand in operands:
            trace.shadows.observe_identity(operand)
        if all(has_default(type(operand), "__eq__") for operand in operands):
            return OPERATORS[symbol](left, right)
    if any(map(_is_other_number, operands)):  # It would pass a stand-in by, and not fail.
        left, right = (x.concrete() if isinstance(x, StandIn) else x for x in operands)
        operands = left, right
    numeric = not is_boxed(right if type(left) in PLAIN else left)
    return library.call_library(trace, OPERATORS[symbol], operands, {}, numeric)


def _is_other_number(value: object) -> bool:
    """Such as a `Fraction` or an `IntFlag`."""
    is_known = type(value) in PLAIN or isinstance(value, np.generic | StandIn)
    return not is_known and isinstance(value, numbers.Number)


def _user_defined(trace: Trace, name: str, left: Any, right: Any) -> Any:
    """Python's dispatch, as far as it goes through the user's own methods."""
    base = name[1:] if name[1:] in ARITHMETIC.values() and name[0] == "i" else name
    attempts = [(left, n, right) for n in dict.fromkeys([name, base])]
    if type(left) is not type(right) or name in _MIRRORED:
        reflected = (right, _MIRRORED.get(name, "r" + base), left)
        is_subclass = type(right) is not type(left) and isinstance(right, type(left))
        attempts.insert(len(attempts) - is_subclass, reflected)
    for obj, method_name, other in attempts:
        method = python_method(trace, obj, f"__{method_name}__")
        if method and is_users(method.__func__):
            result = operations.call(method, (other,), {})
            if result is not NotImplemented:
                return result
        elif hasattr(type(obj), f"__{method_name}__") and is_users(type(obj)):
            break
    return DECLINED


@operations.binary.rule(_CONTAINERS, Rank.CONTAINER)
def _on_containers(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if symbol == "+=" and isinstance(left, list):
        return operations.call(list.__iadd__, (left, right), {})
    if symbol in ("+", "+=", "*", "|") and not any(
        isinstance(side, Tracer | Scalar) for side in (left, right)
    ):
        operands = [v.concrete() if isinstance(v, Exact) else v for v in (left, right)]
        for operand in operands:
            if isinstance(operand, list | dict):
                tracking.touch(trace, operand)
        result = OPERATORS[symbol](*operands)
        return tracking.new(result) if isinstance(result, list | dict) else result
    is_same_kind = type(left) is type(right) and type(left) in (list, tuple)
    if symbol in ("==", "!=") and is_same_kind:
        left, right = (tracking.opened(trace, side) for side in (left, right))
        pairs = [pair for pair in zip(left, right, strict=False) if pair[0] is not pair[1]]
        tests = [functools.partial(binary, "==", *pair) for pair in pairs]
        are_numbers = all(isinstance(item, (Scalar, *NUMBERS)) for pair in pairs for item in pair)
        join = all_at_once if are_numbers else both
        equal = len(left) == len(right) and join(*tests, lambda: True)
        return equal if symbol == "==" else not_(equal)
    return library.call_library(trace, OPERATORS[symbol], (left, right), {}, numeric=False)


def _is(trace: Trace, left: Any, right: Any) -> Any:
    if left is right or (isinstance(left, Scalar) and same(left, right)):
        return True
    for value, other in ((left, right), (right, left)):
        is_boolean = isinstance(value, Exact | Number) and value.eager_type is bool
        if (
            is_boolean
            and (other.eager_type if isinstance(other, Exact | Number) else type(other)) is bool
        ):
            return binary("==", value, other)
        if type(other) in NUMBERS and isinstance(value, Tracer | Scalar | Exact):
            return _is_the_number(trace, value, other)
    if {type(left), type(right)} <= {ExactPerTrip, int, float}:  # Python shares small integers.
        return operator.is_(*(v.concrete() if isinstance(v, Exact) else v for v in (left, right)))
    if isinstance(left, Scalar) and isinstance(right, Scalar):
        raise Refusal(Reason.NEEDS_VALUE, "`is` on numbers that depend on arrays")
    is_picked = id(left) in trace.merges.picked or id(right) in trace.merges.picked
    if trace.journal.may_alias(left, right) or (is_picked and type(left) is type(right)):
        raise Refusal(Reason.UNCERTAIN_ALIAS, "an operand of `is`")
    found: list[Any] = [r for side in (left, right) if (r := trace.shadows.records.get(id(side)))]
    are_alike = isinstance(left, Tracer) and isinstance(right, Tracer) and left.shape == right.shape
    if are_alike:
        inputs: list[Any] = [*trace.shadows.inputs.values(), *trace.lengths.inputs.values()]
        found = [i for i in inputs if i.tracer is left or i.tracer is right]
    if len(found) == 2:
        result = found[0].real is found[1].real
        code = Code("({} is {}) is {}", found[0].source, found[1].source, result)
        trace.shadows.reads.guard(code, found[0].source.label, Aspect.ALIAS)
        return result
    if are_alike and (id(left) in trace.merges.arrays or id(right) in trace.merges.arrays):
        raise Refusal(Reason.NEEDS_VALUE, "`is` on an array that a branch or loop chose")
    if adapter_for(left) and adapter_for(right):
        trace.shadows.observe_identity(left)
        trace.shadows.observe_identity(right)
    return False


def _is_the_number(trace: Trace, value: Any, number: Any) -> Any:
    """As in `found is False` and `root is np.nan`."""
    if isinstance(value, Exact):
        return apply_exactly(operator.is_, (value, number))
    if type(number) is float:
        is_chosen = isinstance(value, Number) and id(value.array) in trace.merges.arrays
        is_float = is_chosen and value.eager_type is float
        may_be_it = is_float or float in trace.merges.former_types(value)
        is_known = not may_be_it or promotions.is_told_from(trace, number)
    else:
        is_known = promotions.need_eager_type(trace, value, lambda kind: kind is type(number))
    if not is_known:
        raise Refusal(Reason.NEEDS_VALUE, "`is` on a number that a branch or loop chose")
    is_shared = type(number) is int and number in _SHARED_INTEGERS
    return (
        is_shared
        and isinstance(value, Number)
        and value.eager_type is int
        and binary("==", value, number)
    )


@operations.unary.rule(object, Rank.OBJECT)
def _unary(trace: Trace, symbol: str, value: Any) -> Any:
    if type(value) in PLAIN:
        return UNARY_OPERATORS[symbol](value)
    if not isinstance(value, jax.Array):
        if method := python_method(trace, value, f"__{UNARY[symbol]}__"):
            return operations.call(method, (), {})
    return library.call_library(trace, UNARY_OPERATORS[symbol], (value,), {})


@operations.convert.rule(object, Rank.OBJECT)
def _convert(trace: Trace, kind: Callable[[Any], Any], value: Any) -> Any:
    if is_exact(value):
        return kind(value)
    if method := python_method(trace, value, f"__{kind.__name__}__"):
        return operations.call(method, (), {})
    return library.call_library(trace, kind, (value,), {}, numeric=False)
