"""Keeping the journal and the guards informed about objects that converted code handles."""

import enum
import gc
import operator
from collections.abc import Hashable, Iterator, Mapping, MappingView
from contextlib import ExitStack
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Code, Constant
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.objects import probes
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import has_default, instance_dict
from dy2st.state.provenance import describe, library_of, package_of
from dy2st.state.reads import compares_by_value
from dy2st.state.walk import parts_of, reachable, replaced
from dy2st.values import operations
from dy2st.values.bounded_lists import entries_of, tail_of
from dy2st.values.choices import Choice, may_be_missing
from dy2st.values.lazy import Lazy, force
from dy2st.values.numpy_arrays import NumpyBuffer, is_plain_array
from dy2st.values.plain import BUFFERS, PLAIN
from dy2st.values.protocol import Contents, StandIn
from dy2st.values.scalars import Exact, FreeSize, Scalar, with_free_sizes

_KEYS: type = type({}.keys())
_DICT_VIEWS: tuple[type, ...] = (_KEYS, type({}.values()), type({}.items()), MappingProxyType)
_GETTERS = (operator.itemgetter, operator.attrgetter)
_NEVER_OWN = (type, enum.Enum, jax.Array, Tracer, StandIn, np.finfo, np.iinfo, *_GETTERS)
"""What cannot change, or is followed in another way."""


def new(obj: Any) -> Any:
    if trace := current():
        trace.journal.register(obj)
    return obj


def outside(trace: Trace, value: Any, label: str) -> Any:
    """Treat a value that came by an untracked way as the same outside value on every call."""
    reads = trace.shadows.reads
    return trace.shadows.of(value, reads.define(Code("{}", Constant(value)), label))


def touch(trace: Trace, obj: Any, in_any_order: bool = False) -> None:
    """The trace is about to depend on which keys `obj` has."""
    table, obj = obj, trace.journal.owners.get(id(obj), obj)
    trace.journal.check(obj)
    if table is not obj and not in_any_order and type(obj) in trace.merges.reordered:
        raise Refusal(Reason.UNKNOWN_CONTENTS, f"the __dict__ of {describe(obj)}")
    if not in_any_order:
        trace.key_orders.need(obj)
    trace.journal.last_read[id(obj)] = trace.journal.now()
    trace.shadows.guard_keys(obj, in_any_order)
    has_gaps = isinstance(table, dict) and any(map(may_be_missing, dict.values(table)))
    if has_gaps or tail_of(obj) is not None or entries_of(obj) is not None:
        raise Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))


def opened(trace: Trace, obj: Any, in_any_order: bool = False) -> Any:
    """Make `obj` fit for Python's own operations that look one level deep."""
    holder = trace.journal.owners.get(id(obj), obj)
    if (adapter := adapter_for(holder)) and adapter.mutable:
        touch(trace, holder, in_any_order)
        contents = adapter.read(holder)
        if any(isinstance(value, Lazy) for value in contents.values()):
            adapter.write(holder, {name: force(value) for name, value in contents.items()})
    return obj


def use(trace: Trace, value: object, in_any_order: bool = False) -> None:
    """Call before Python's own code reads a value that may show another's contents."""
    if isinstance(value, _DICT_VIEWS):
        for shown in filter(trace.journal.is_known, gc.get_referents(value)):
            (touch if isinstance(value, _KEYS) else opened)(trace, shown, in_any_order)
    trace.untracked.use(value)


def key(value: Any) -> Any:
    """A value that is about to be hashed."""
    trace = current()
    if trace is None or type(value) in PLAIN:
        return value
    if isinstance(value, Exact | Choice):
        return value.concrete()
    if type(value) is tuple:
        return tuple(map(key, value))
    if isinstance(value, Scalar | FreeSize):
        raise Refusal(Reason.NEEDS_VALUE, "a dict key or set item")
    trace.shadows.observe_identity(value)
    if (
        adapter_for(value)
        and isinstance(value, Hashable)
        and not has_default(type(value), "__hash__")
    ):
        operations.call(hash, (value,), {})  # Opens all that its `__hash__` and `__eq__` read.
    return value


def mapping(value: Any) -> Any:
    """The operand of `**`."""
    trace = current()
    if trace is None or isinstance(value, dict) or not (adapter_for(value) or _has_keys(value)):
        return opened(trace, value) if trace else value
    if isinstance(value, StandIn):
        return probes.example(trace, value)  # For Python's own error.
    keys = operations.call(operations.get_attribute(value, "keys"), (), {})
    return {name: operations.get_item(value, name) for name in operations.iterate(keys)}


def _has_keys(value: object) -> bool:
    return hasattr(type(value), "keys")


def adopt(trace: Trace, value: Any, boxes: bool = True) -> Any:
    """Take in what a library made: note the births, and make the stand-ins.

    Unless `boxes`, NumPy arrays and sizes stay as they are, as they do in a library's own objects.
    """
    buffers: dict[int, NumpyBuffer] = {}

    def read(value: object) -> Contents | None:
        is_opaque = isinstance(value, Tracer | StandIn | type | FunctionType | CellType)
        if is_opaque or not (adapter := adapter_for(value)):
            return None
        if boxes and not isinstance(value, list | tuple | dict):
            return None
        if adapter.mutable and not trace.journal.register(value):
            return None
        trace.key_orders.note_foreign(value)
        return adapter.read(value)

    def leaf(value: Any) -> object:
        if type(value) in PLAIN or isinstance(value, Tracer | StandIn | type):
            return value
        if adapter_for(value):
            return adopt(trace, value, boxes=False) if boxes else value
        for part in (instance_dict(value) or {}).values() if isinstance(value, Mapping) else ():
            trace.key_orders.need(part)  # No one would see it being used.
        if boxes and is_plain_array(value):
            if trace.untracked.has(value):
                return trace.untracked.stand_in(value)
            if id(value) not in buffers:
                buffers[id(value)] = new(NumpyBuffer.like(value, value))
            return buffers[id(value)]
        if not trace.shadows.is_outside(value):
            trace.untracked.note(value)
        if _has_hidden_state(value) and not trace.shadows.is_outside(value):
            trace.journal.register(value)
        return with_free_sizes(value) if boxes else value

    return replaced(value, leaf, read)


def note_made(trace: Trace, function: object, result: object) -> None:
    """Note the birth of an atom of which each call makes its own, so that no constant will do."""
    if type(result) in PLAIN or isinstance(result, _NEVER_OWN) or adapter_for(result):
        return
    is_constructed = isinstance(function, type) and not library_of(type(result)).has_inert_objects
    is_made = is_constructed or type(result).__hash__ is None
    if is_made and not compares_by_value(result) and not trace.shadows.is_outside(result):
        if trace.journal.register(result):
            trace.journal.made_anew.add(id(result))


def refuse_finalizers(trace: Trace, made: object) -> None:
    """For what a library made: its `__del__` would run once, when the trace is dropped."""

    def read(value: object) -> Contents | None:
        is_new = not isinstance(value, Tracer | StandIn | FunctionType)
        return parts_of(value) if is_new and not trace.journal.is_known(value) else None

    found = [
        v for v in reachable([made], read) if hasattr(type(v), "__del__") and read(v) is not None
    ]
    for obj in found:
        trace.journal.register_copy(obj)
    if found:
        subject = f"making {type(found[0]).__name__}, which has a finalizer,"
        raise Refusal(Reason.IMPURE_CALL, subject)


def _has_hidden_state(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return bool(value.__closure__) and "<locals>" in value.__code__.co_qualname
    if isinstance(value, (Iterator, MappingView, np.ndarray, BaseExceptionGroup, *BUFFERS)):
        return True
    return package_of(value) == "contextlib" or may_change_itself(value)


def may_change_itself(value: Any) -> bool:
    """Whether it is a library's object, such as a cache or a solver, that a call may change."""
    if isinstance(value, ExitStack):
        return True
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType | np.ufunc)
    is_stateful = library_of(type(value)).has_stateful_objects
    return is_stateful and not is_code and not compares_by_value(value)
