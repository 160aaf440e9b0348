"""The host code that stores what a program changed into the caller's objects."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.staging.emitter import Emitter
from dy2st.staging.merge import same_contents
from dy2st.staging.tails import is_tail
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Attribute, Contents
from dy2st.state.adapters.callables import VALUE
from dy2st.state.adapters.containers import DictAdapter, ListAdapter
from dy2st.state.reads import Aspect
from dy2st.state.shadows import Origin, Variable
from dy2st.state.stand_ins import UNBOUND, NumpyBuffer, may_be_missing, same

state_is_scratch: ContextVar[bool] = ContextVar("dy2st_state_is_scratch", default=False)
"""Set by a caller that will put all state back, so that a tracer stored in it cannot leak."""


@dataclass
class Write:
    label: str
    holder: str
    value: str
    """An expression, evaluated before anything is stored."""
    statement: str
    """Stores the value, which it calls `{}`."""


def writes_of(trace: Trace, emitter: Emitter) -> list[Write]:
    shadows, writes = trace.shadows, []
    variables = {id(variable.cell): variable for variable in shadows.variables.values()}
    for key, (obj, _) in list(trace.root.start.saved.items()):
        if key in variables:
            writes += _variable_writes(emitter, variables[key])
        elif origin := shadows.origins.get(key):
            contents = emitter.contents(obj)
            if not same_contents(contents, origin.initial):
                origin.identity_matters = origin.is_written = True
                writes += _object_writes(emitter, origin, contents)
    return writes


def _variable_writes(emitter: Emitter, variable: Variable) -> list[Write]:
    value = emitter.contents(variable.cell)[VALUE]
    if same(value, variable.initial):
        return []
    holder, quote = emitter.quote(variable.holder), emitter.quote
    statement = f"{quote(set_variable)}({holder}, {quote(variable.name)}, {{}})"
    return [Write(variable.name, holder, emitter.emit(value), statement)]


def set_variable(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder[name] = value
        if value is UNBOUND:
            del holder[name]
    elif value is not UNBOUND:
        type.__setattr__(holder, name, value)
    elif name in vars(holder):
        type.__delattr__(holder, name)


def _object_writes(emitter: Emitter, origin: Origin, contents: Contents) -> list[Write]:
    quote, initial, shadow = emitter.quote, origin.initial, origin.shadow
    name, label, adapter = origin.source.name, origin.source.label, adapter_for(shadow)
    assert adapter
    if isinstance(shadow, NumpyBuffer):
        return [Write(label, name, emitter.data(shadow), f"{name}[...] = {{}}")]
    old_items, items = ([k for k in c if type(k) is not Attribute] for c in (initial, contents))
    changed = {k: v for k, v in contents.items() if k not in initial or not same(v, initial[k])}
    writes = []
    if any(is_tail(contents.get(key)) for key in old_items):  # Some old items may be gone.
        values = ", ".join(map(emitter.emit, contents.values()))
        return [Write(label, name, f"[{values}]", f"{name}[:] = {{}}")]
    if isinstance(adapter, ListAdapter) and items[: len(old_items)] == old_items != items:
        tail = ", ".join(emitter.emit(changed.pop(key)) for key in items[len(old_items) :])
        extend = f"{quote(adapter.native_base.extend)}({name}, {{}})"
        writes.append(Write(label, name, f"[{tail}]", extend))
    elif items != old_items and not (
        isinstance(adapter, DictAdapter) and items[: len(old_items)] == old_items
    ):
        rewrite = f"{quote(adapter.write)}({name}, {{}})"
        return [Write(label, name, emitter.dict_of(contents), rewrite)]
    changed |= {key: UNBOUND for key in initial if key not in contents}
    for key, value in changed.items():
        is_certain = value is not UNBOUND and not may_be_missing(value)
        statement = adapter.write_code(origin.real, name, key, quote) if is_certain else None
        statement = statement or f"{quote(adapter.put)}({name}, {emitter.key(key)}, {{}})"
        part = f".{key.name}" if type(key) is Attribute and key is not VALUE else ""
        writes.append(Write(label + part, name, emitter.emit(value), statement))
    return writes


def guard_distinct_objects(trace: Trace) -> None:
    """A program traced on two objects is wrong for one object passed twice, if it writes to it."""
    reads = trace.shadows.reads
    by_type: dict[type, list[Origin]] = {}
    for origin in trace.shadows.origins.values():
        by_type.setdefault(type(origin.real), []).append(origin)
    for origins in by_type.values():
        if origins[1:] and any(origin.identity_matters for origin in origins):
            ids = ", ".join(f"id({origin.source.name})" for origin in origins)
            reads.guard(f"len({{{ids}}}) == {len(origins)}", origins[0].source.label, Aspect.ALIAS)
    arrays = by_type.get(np.ndarray, [])
    for written in (origin for origin in arrays if origin.is_written):
        name, label = written.source.name, written.source.label
        reads.guard(f"{name}.flags.writeable", label, Aspect.TYPE)
        for other in (origin for origin in arrays if origin is not written):
            overlap = bool(np.may_share_memory(written.real, other.real))
            test = f"{reads.quote(np.may_share_memory)}({name}, {other.source.name})"
            reads.guard(f"{test} == {overlap}", label, Aspect.ALIAS)
            if overlap:
                raise Refusal(Reason.UNCERTAIN_ALIAS, f"part of {other.source.label}")


def check_no_leak(site: Site | None, labels: list[str], holders: Any, values: Any) -> None:
    """Under a caller's transformation, refuse a write that would leak a tracer or run only once."""
    if state_is_scratch.get():
        return
    for label, holder, value in zip(labels, holders, values, strict=True):
        adapter = adapter_for(holder)
        if adapter and adapter.accepts_tracers(holder):
            continue
        if not runs_now() or _holds_tracer(value, set()):
            raise ConversionError(
                str(Refusal(Reason.UNDER_TRANSFORMATION, f"writing to {label}", site))
            )


def _holds_tracer(value: Any, seen: set[int]) -> bool:
    adapter = adapter_for(value)
    if not adapter or id(value) in seen:
        return isinstance(value, Tracer)
    seen.add(id(value))
    return any(_holds_tracer(part, seen) for part in adapter.read(value).values())
