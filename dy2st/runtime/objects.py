"""Keeping the journal and the guards informed about objects that converted code handles."""

from collections.abc import Callable, Hashable, Iterator, MappingView
from contextlib import ExitStack
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import attributes, calls, free_sizes, items, iteration
from dy2st.staging.branches import split
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import has_default
from dy2st.state.provenance import describe, package_of
from dy2st.state.reads import compares_by_value
from dy2st.state.stand_ins import (
    PLAIN,
    Choice,
    Lazy,
    NumpyBuffer,
    StandIn,
    Symbol,
    force,
    may_be_missing,
)


def new(obj: Any) -> Any:
    if trace := current():
        trace.journal.register(obj)
    return obj


def outside(trace: Trace, value: Any, label: str) -> Any:
    """Treat a value that came by an untracked way as the same outside value on every call."""
    reads = trace.shadows.reads
    return trace.shadows.of(value, reads.define(reads.quote(value), label))


def touch(trace: Trace, obj: Any) -> None:
    """The trace is about to depend on which keys `obj` has."""
    obj = trace.journal.owners.get(id(obj), obj)
    trace.journal.check(obj)
    trace.journal.last_read[id(obj)] = trace.journal.now()
    trace.shadows.guard_keys(obj)
    has_gaps = isinstance(obj, dict) and any(map(may_be_missing, dict.values(obj)))
    if has_gaps or tail_of(obj) is not None:
        raise Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))


def opened(trace: Trace, obj: Any) -> Any:
    """Make `obj` fit for Python's own operations that look one level deep."""
    holder = trace.journal.owners.get(id(obj), obj)
    if (adapter := adapter_for(holder)) and adapter.mutable:
        touch(trace, holder)
        contents = adapter.read(holder)
        if any(isinstance(value, Lazy) for value in contents.values()):
            adapter.write(holder, {name: force(value) for name, value in contents.items()})
    return obj


def key(value: Any) -> Any:
    """A value that is about to be hashed."""
    trace = current()
    if trace is None or type(value) in PLAIN:
        return value
    if isinstance(value, Symbol | Choice):
        return value.concrete()
    if type(value) is tuple:
        return tuple(map(key, value))
    if trace.flavour(value) is not None or free_sizes.is_free(value):
        raise Refusal(Reason.NEEDS_VALUE, "a dict key or set item")
    trace.shadows.observe_identity(value)
    if (
        adapter_for(value)
        and isinstance(value, Hashable)
        and not has_default(type(value), "__hash__")
    ):
        calls.call(trace, hash, (value,), {})  # Opens all that its `__hash__` and `__eq__` read.
    return value


def mapping(value: Any) -> Any:
    """The operand of `**`."""
    trace = current()
    if trace is None or isinstance(value, dict) or not adapter_for(value):
        return opened(trace, value) if trace else value
    if isinstance(value, Choice):
        value.concrete()
    keys = calls.call(trace, attributes.get_attribute(trace, value, "keys"), (), {})
    return {name: items.get_item(trace, value, name) for name in iteration.iterate(trace, keys)}


def for_each_choice(trace: Trace, operands: list[Any], use: Callable[..., Any]) -> Any:
    """Call `use(*operands)` for each option of the first operand that is a `Choice`."""
    index = next(i for i, operand in enumerate(operands) if isinstance(operand, Choice))
    before, after = operands[:index], operands[index + 1 :]
    return split(trace, operands[index], lambda option: use(*before, option, *after))


def adopt(trace: Trace, value: Any, boxes: bool = True) -> Any:
    """Take in what a library made: note the births, and give NumPy arrays their stand-ins."""
    if type(value) in PLAIN or isinstance(value, Tracer | StandIn | type):
        return value
    if type(value) is np.ndarray and boxes and value.dtype.kind in "biufc":
        return new(NumpyBuffer(value, value.dtype))
    adapter = adapter_for(value)
    if not adapter:
        if _has_hidden_state(value) and not trace.shadows.is_outside(value):
            trace.journal.register(value)
        return value
    if isinstance(value, FunctionType | CellType):
        return value
    if adapter.mutable and not trace.journal.register(value):
        return value
    boxes = boxes and isinstance(value, list | tuple | dict)
    contents = adapter.read(value)
    adopted = {name: adopt(trace, part, boxes) for name, part in contents.items()}
    if all(adopted[name] is part for name, part in contents.items()):
        return value
    if not adapter.mutable:
        return adapter.create(adapter.layout(value), adopted)
    adapter.write(value, adopted)
    return value


def _has_hidden_state(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return bool(value.__closure__) and "<locals>" in value.__code__.co_qualname
    if isinstance(value, Iterator | MappingView | bytearray | np.ndarray):
        return True
    return package_of(value) == "contextlib" or may_change_itself(value)


def may_change_itself(value: Any) -> bool:
    """Whether it is a library's object, such as a cache or a solver, that a call may change."""
    if isinstance(value, ExitStack):
        return True
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType | np.ufunc)
    is_stateful = package_of(type(value)) in ("functools", "scipy", "decimal", "argparse")
    return is_stateful and not is_code and not compares_by_value(value)
