"""What a program changed in the caller's objects, as writes for the host."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.host.endings import STORED, Write
from dy2st.host.expressions import Aspect, Code, Constant, Form, calling
from dy2st.host.rows import refill
from dy2st.host.streams import StateCell
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.staging.forms import FormBuilder
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Attribute, same_keys
from dy2st.state.adapters.callables import VALUE
from dy2st.state.adapters.containers import DictAdapter, ListAdapter
from dy2st.state.adapters.instances import InstanceAdapter, has_default, instance_dict
from dy2st.state.reads import Reads
from dy2st.state.shadows import Origin, Variable
from dy2st.state.walk import reachable
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.choices import may_be_missing
from dy2st.values.lazy import same
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import Contents

state_is_scratch: ContextVar[bool] = ContextVar("dy2st_state_is_scratch", default=False)
"""Set by a caller that will put all state back, so that a tracer stored in it cannot leak."""


def writes_of(trace: Trace, forms: FormBuilder) -> list[Write]:
    shadows, writes = trace.shadows, []
    variables = {id(variable.cell): variable for variable in shadows.variables.values()}
    for key, (obj, _) in list(trace.root.start.saved.items()):
        if key in variables:
            writes += _variable_writes(forms, variables[key])
        elif origin := shadows.origins.get(key):
            contents = forms.parts(obj)
            if not same_contents(contents, origin.initial):
                origin.identity_matters = origin.is_written = True
                writes += _object_writes(forms, origin, contents)
    return writes


def _variable_writes(forms: FormBuilder, variable: Variable) -> list[Write]:
    value = forms.parts(variable.cell)[VALUE]
    if same(value, variable.initial):
        return []
    store = calling(set_variable, variable.holder, variable.name, STORED)
    return [Write(variable.name, Constant(variable.holder), forms.of(value), store)]


def set_variable(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder[name] = value
        if value is UNBOUND:
            del holder[name]
    elif value is not UNBOUND:
        type.__setattr__(holder, name, value)
    elif name in vars(holder):
        type.__delattr__(holder, name)


def _array_writes(forms: FormBuilder, origin: Origin, data: object) -> list[Write]:
    holder, label = origin.source, origin.source.label
    assignments = origin.shadow.assignments_between(origin.initial["data"], data)
    if assignments is None:
        stores = [(forms.array(data), Code("{}[...] = {}", holder, STORED))]
    else:
        stores = [
            (_listed(map(forms.array, a.arrays)), calling(a.repeat, holder, STORED))
            for a in assignments
        ]
    return [Write(label, holder, value, store, copies_items=True) for value, store in stores]


def _listed(items: Iterable[Form]) -> Form:
    forms = list(items)
    return Code(f"[{'{}, ' * len(forms)}]", *forms)


def _object_writes(forms: FormBuilder, origin: Origin, contents: Contents) -> list[Write]:
    initial, holder, label = origin.initial, origin.source, origin.source.label
    adapter = adapter_for(origin.shadow)
    assert adapter

    def listed(values: Iterable[object]) -> Form:
        return _listed(map(forms.of, values))

    if isinstance(origin.shadow, NumpyBuffer):
        return _array_writes(forms, origin, contents["data"])
    if forms.is_piece and isinstance(origin.real, set):  # Other steps would leave another order.
        raise Refusal(Reason.UNKNOWN_CONTENTS, "the order of a set")
    old_items, items = ([k for k in c if type(k) is not Attribute] for c in (initial, contents))
    changed = {k: v for k, v in contents.items() if k not in initial or not same(v, initial[k])}
    keeps_items, writes = same_keys(items[: len(old_items)], old_items), []
    has_new_keys = not keeps_items or len(items) > len(old_items)
    if any(isinstance(contents.get(key), BoundedList) for key in old_items):  # Some may be gone.
        return [Write(label, holder, listed(contents.values()), calling(refill, holder, STORED))]
    if isinstance(adapter, ListAdapter) and keeps_items and has_new_keys:
        added = listed(changed.pop(key) for key in items[len(old_items) :])
        writes.append(
            Write(label, holder, added, calling(adapter.native_base.extend, holder, STORED))
        )
    elif has_new_keys and not (isinstance(adapter, DictAdapter) and keeps_items):
        pairs = [form for pair in forms.pairs(contents) for form in pair]
        whole = Code("{{" + "{}: {}, " * len(contents) + "}}", *pairs)
        return [Write(label, holder, whole, calling(adapter.write, holder, STORED))]
    changed |= {key: UNBOUND for key in initial if key not in contents}
    for key, value in changed.items():
        is_certain = value is not UNBOUND and not may_be_missing(value)
        store = adapter.write_code(origin.real, holder, key) if is_certain else None
        store = store or calling(adapter.put, holder, forms.key(key), STORED)
        part = f".{key.name}" if type(key) is Attribute and key is not VALUE else ""
        is_state = type(origin.real) is StateCell
        writes.append(Write(label + part, holder, forms.of(value), store, copies_items=is_state))
    return writes


def guard_distinct_objects(trace: Trace) -> None:
    """A program traced on two objects is wrong for one object passed twice, if it writes to it."""
    reads = trace.shadows.reads
    _guard_distinct_dicts(reads, trace.shadows.origins.values())
    by_type: dict[type, list[Origin]] = {}
    for origin in trace.shadows.origins.values():
        by_type.setdefault(type(origin.real), []).append(origin)
    for origins in by_type.values():
        if origins[1:] and any(origin.identity_matters for origin in origins):
            sources = [origin.source for origin in origins]
            reads.guard(_are_distinct(sources), sources[0].label, Aspect.ALIAS)
    arrays = by_type.get(np.ndarray, [])
    for written in (origin for origin in arrays if origin.is_written):
        source, label = written.source, written.source.label
        reads.guard(Code("{}.flags.writeable", source), label, Aspect.TYPE)
        for other in (origin for origin in arrays if origin is not written):
            overlap = bool(np.may_share_memory(written.real, other.real))
            test = calling(np.may_share_memory, source, other.source)
            reads.guard(Code("{} == {}", test, overlap), label, Aspect.ALIAS)
            if overlap:
                raise Refusal(Reason.UNCERTAIN_ALIAS, f"part of {other.source.label}")


def _are_distinct(objects: Sequence[Form]) -> Code:
    return Code("len({{" + "id({}), " * len(objects) + "}}) == {}", *objects, len(objects))


def _guard_distinct_dicts(reads: Reads, origins: Iterable[Origin]) -> None:
    """An object and its `__dict__`, or two objects with one, get shadows that share nothing."""
    first: dict[int, Origin] = {}
    for origin in origins:
        is_instance = isinstance(adapter_for(origin.real), InstanceAdapter)
        attributes = origin.real if type(origin.real) is dict else instance_dict(origin.real)
        if is_instance and attributes is not None:
            other = first.setdefault(id(attributes), origin)
            if other is not origin and (origin.is_written or other.is_written):
                raise Refusal(Reason.UNCERTAIN_ALIAS, f"part of {other.source.label}")
    written = next((origin for origin in first.values() if origin.is_written), None)
    if written and len(first) > 1 and any(type(o.real) is not dict for o in first.values()):
        dicts = [_dict_of(origin) for origin in first.values()]
        reads.guard(_are_distinct(dicts), written.source.label, Aspect.ALIAS)


def _dict_of(origin: Origin) -> Form:
    if type(origin.real) is dict:
        return origin.source
    is_direct = has_default(type(origin.real), "__getattribute__")
    return (
        Code("{}.__dict__", origin.source) if is_direct else calling(instance_dict, origin.source)
    )


def check_no_leak(site: Site | None, labels: list[str], holders: Any, values: Any) -> None:
    """Under a caller's transformation, refuse a write that would leak a tracer or run only once."""
    if state_is_scratch.get():
        return
    for label, holder, value in zip(labels, holders, values, strict=True):
        adapter = adapter_for(holder)
        if adapter and adapter.accepts_tracers(holder):
            continue
        if not runs_now() or any(isinstance(part, Tracer) for part in reachable([value])):
            raise ConversionError(
                str(Refusal(Reason.UNDER_TRANSFORMATION, f"writing to {label}", site))
            )
