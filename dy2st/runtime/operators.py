"""Unary and binary operators."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.passes.speedups import as_bit_operation
from dy2st.runtime import (
    attributes,
    calls,
    conditions,
    cut_arrays,
    free_sizes,
    growing_lists,
    items,
    library,
    numbers,
    numpy_arrays,
    objects,
    text,
)
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import PYTHON, Trace, current
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import has_default
from dy2st.state.provenance import is_users
from dy2st.state.reads import Aspect
from dy2st.state.stand_ins import (
    ARITHMETIC,
    ORDERINGS,
    PLAIN,
    UNARY,
    Choice,
    Cut,
    Deferred,
    NumpyArray,
    Symbol,
    force,
)

_NAMES = ARITHMETIC | ORDERINGS | {s + "=": "i" + name for s, name in ARITHMETIC.items()}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in _NAMES.items()},
    "is": operator.is_,
    "is not": operator.is_not,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_CONTAINERS = (list, tuple, dict)


def binary(symbol: str, left: Any, right: Any) -> Any:
    trace = current()
    if trace is None or (type(left) in PLAIN and type(right) in PLAIN):
        return _FUNCTIONS[symbol](left, right)
    left, right = force(left), force(right)
    if isinstance(left, Choice) or isinstance(right, Choice):
        return objects.for_each_choice(trace, [left, right], functools.partial(binary, symbol))
    if symbol in ("is", "is not", "in", "not in"):
        result = _is(trace, left, right) if "is" in symbol else items.contains(trace, right, left)
        return conditions.not_(result) if "not" in symbol else result
    if is_users(type(left)) or is_users(type(right)):
        result = _user_defined(trace, _NAMES[symbol], left, right)
        if result is not NotImplemented:
            return result
    plain = symbol if symbol in ORDERINGS else symbol.removesuffix("=")
    operands = [left, right]
    if Cut in map(type, operands) and plain != "@":
        return cut_arrays.elementwise(trace, _FUNCTIONS[plain], operands)
    if any(map(free_sizes.is_free, operands)):
        return free_sizes.binary(trace, plain, _FUNCTIONS[plain], left, right)
    if any(numpy_arrays.is_numpy(trace, operand) for operand in operands):
        return numpy_arrays.binary(trace, _FUNCTIONS[symbol], _FUNCTIONS[plain], left, right)
    if (
        isinstance(left, Deferred)
        or isinstance(right, Deferred)
        or (plain == "%" and text.is_text(left))
    ):
        kind = bool if symbol in ORDERINGS else str
        return text.on_host(trace, _FUNCTIONS[plain], operands, kind)
    if all(numbers.is_exact(operand) for operand in operands):
        return apply_exactly(_FUNCTIONS[plain], operands)
    faster = as_bit_operation(plain, left, right)
    if all(numbers.is_number(trace, operand) for operand in operands):
        return numbers.binary(trace, plain, faster or _FUNCTIONS[plain], left, right)
    if isinstance(left, _CONTAINERS) or isinstance(right, _CONTAINERS):
        return _on_containers(trace, symbol, left, right)
    if symbol in ("==", "!=") and not any(hasattr(operand, "dtype") for operand in operands):
        for operand in operands:
            trace.shadows.observe_identity(operand)
        if all(has_default(type(operand), "__eq__") for operand in operands):
            return _FUNCTIONS[symbol](left, right)
    return library.call_library(trace, faster or _FUNCTIONS[symbol], (left, right), {})


def _user_defined(trace: Trace, name: str, left: Any, right: Any) -> Any:
    """Python's dispatch, as far as it goes through the user's own methods."""
    base = name[1:] if name[1:] in ARITHMETIC.values() and name[0] == "i" else name
    attempts = [(left, n, right) for n in dict.fromkeys([name, base])]
    if type(left) is not type(right) or name in _MIRRORED:
        reflected = (right, _MIRRORED.get(name, "r" + base), left)
        is_subclass = type(right) is not type(left) and isinstance(right, type(left))
        attempts.insert(len(attempts) - is_subclass, reflected)
    for obj, method_name, other in attempts:
        method = attributes.python_method(trace, obj, f"__{method_name}__")
        if method and is_users(method.__func__):
            result = calls.call(trace, method, (other,), {})
            if result is not NotImplemented:
                return result
        elif hasattr(type(obj), f"__{method_name}__") and is_users(type(obj)):
            break
    return NotImplemented


def _on_containers(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if symbol == "+=" and isinstance(left, list):
        return items.call_method(trace, list.__iadd__, left, (right,), {})
    has_tail = tail_of(left) is not None or tail_of(right) is not None
    if symbol == "+" and has_tail and type(left) is type(right):
        return _on_containers(trace, "+=", growing_lists.copy(trace, left), right)
    if (
        symbol in ("+", "+=", "*", "|")
        and not isinstance(left, Tracer)
        and not isinstance(right, Tracer)
    ):
        operands = [v.concrete() if isinstance(v, Symbol) else v for v in (left, right)]
        for operand in operands:
            if isinstance(operand, list | dict):
                objects.touch(trace, operand)
        result = _FUNCTIONS[symbol](*operands)
        return objects.new(result) if isinstance(result, list | dict) else result
    is_same_kind = type(left) is type(right) and type(left) in (list, tuple)
    if symbol in ("==", "!=") and is_same_kind:
        left, right = (objects.opened(trace, side) for side in (left, right))
        pairs = [pair for pair in zip(left, right, strict=False) if pair[0] is not pair[1]]
        tests = [functools.partial(binary, "==", *pair) for pair in pairs]
        equal = len(left) == len(right) and conditions.both(*tests, lambda: True)
        return equal if symbol == "==" else conditions.not_(equal)
    return library.call_library(trace, _FUNCTIONS[symbol], (left, right), {}, numeric=False)


def _is(trace: Trace, left: Any, right: Any) -> Any:
    if left is right:
        return True
    for value, other in ((left, right), (right, left)):
        is_boolean = isinstance(value, Symbol) and type(value.sample) is bool
        if type(other) is bool and (
            is_boolean or trace.flavour(value) is PYTHON and value.dtype == bool
        ):
            return binary("==", value, other)
    if trace.journal.may_alias(left, right):
        raise Refusal(Reason.UNCERTAIN_ALIAS, "an operand of `is`")
    found: list[Any] = [r for side in (left, right) if (r := trace.shadows.records.get(id(side)))]
    are_alike = isinstance(left, Tracer) and isinstance(right, Tracer) and left.shape == right.shape
    if are_alike:
        found = [i for i in trace.shadows.inputs.values() if i.tracer is left or i.tracer is right]
    if len(found) == 2:
        result = found[0].real is found[1].real
        code = f"({found[0].source.name} is {found[1].source.name}) is {result}"
        trace.shadows.reads.guard(code, found[0].source.label, Aspect.ALIAS)
        return result
    if are_alike and (id(left) in trace.merged or id(right) in trace.merged):
        raise Refusal(Reason.NEEDS_VALUE, "`is` on an array that a branch or loop chose")
    if adapter_for(left) and adapter_for(right):
        trace.shadows.observe_identity(left)
        trace.shadows.observe_identity(right)
    return False


def unary(symbol: str, value: Any) -> Any:
    trace, function = current(), getattr(operator, f"__{UNARY[symbol]}__")
    if trace is None or type(value := force(value)) in PLAIN:
        return function(value)
    if isinstance(value, Choice):
        return objects.for_each_choice(trace, [value], functools.partial(unary, symbol))
    if isinstance(value, Cut):
        return cut_arrays.elementwise(trace, function, [value])
    if isinstance(value, Symbol):
        return apply_exactly(function, [value])
    if numbers.is_number(trace, value):
        return numbers.as_number(trace, function(numbers.arithmetic_operand(value)))
    if isinstance(value, NumpyArray | np.generic) or numpy_arrays.is_numpy(trace, value):
        return numpy_arrays.call(trace, function, (value,), {}, function)
    if not isinstance(value, jax.Array):
        if method := attributes.python_method(trace, value, f"__{UNARY[symbol]}__"):
            return calls.call(trace, method, (), {})
    return library.call_library(trace, function, (value,), {})
