"""Telling whether an array that a library gives back is a Python number or NumPy's in eager mode.

A library that computes gets a tracer for such a value. If that very tracer comes back, the library
either kept the value as it was or converted it: in a trace `jnp.asarray` returns its operand too.
So the call is made once more, on a made-up number or NumPy array, and the outcomes are compared.
"""

import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir import jaxprs
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.foreign.handover import Handover
from dy2st.runtime.foreign.surroundings import acting_library, libraries_behind
from dy2st.runtime.foreign.watch import current_watch
from dy2st.runtime.objects import probes
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe, library_of
from dy2st.state.walk import parts_of, reachable, replaced
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import Args, Kwargs
from dy2st.values.protocol import Contents, StandIn

_LAYOUT = "__array_interface__"


class _Outcome(NamedTuple):
    """What an eager call left."""

    values: Args
    """Its result, and its operands afterwards."""
    examples: dict[int, Any]
    """By the id of a stand-in for a NumPy array, the array that took its place."""


def with_originals(handover: Handover, result: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result with the stand-ins back in it. So are the objects that the call changed."""
    if id(result) in handover.constants:
        return handover.constants[id(result)][0]
    if handover.constants:
        handover.trace.untracked.note_kept(result, handover.constants.values())
    trace, (function, _), lent = handover.trace, handover.call, handover.originals
    if library_of(function).converts_numpy(function):
        lent = {key: pair for key, pair in lent.items() if not isinstance(pair[1], NumpyArray)}
    hands_through = any(one.hands_through(function) for one in libraries_behind(function))
    earlier = _lent_by_outer_calls(trace) if hands_through else {}
    if not (lent or earlier):
        return result

    def read(value: object) -> Contents | None:
        is_old = trace.journal.is_known(value) and id(value) not in handover.changed
        return None if is_old and not isinstance(value, list | dict) else _parts(value)

    roots = [result, *handover.changed.values()]
    if not any(id(part) in lent or id(part) in earlier for part in reachable(roots, read)):
        return result
    if handover.can_be_repeated and (eager := _eager_outcome(trace, function, args, kwargs)):
        comparison = _Comparison(lent, eager.examples)
        return comparison.restored((result, function, args, kwargs), eager.values)[0]
    if hands_through or acting_library(function).is_watched:
        converted = handover.tracers | current_watch().through_jax
        kept = earlier | {key: pair[1] for key, pair in lent.items() if key not in converted}
        return replaced(tuple(roots), lambda value: kept.get(id(value), value), read)[0]
    # What a callback returned may be beside the result, as with `has_aux`.
    is_beside = handover.has_callbacks and type(result) is tuple
    return handover.passed_on(result) if is_beside else result


def numpys_outcome(handover: Handover, result: Any, args: Args, kwargs: Kwargs) -> Args | None:
    """Eager mode's outcome, if there NumPy computes the result, as it does for einops.

    An assertion that only NumPy's own dtypes may fail is left to Python. So is text that tells of
    them, and the `==` of objects that hold NumPy arrays.
    """
    function: Any = handover.call[0]
    trace, library = handover.trace, acting_library(function)
    if function is operator.eq or function is operator.ne:
        if handover.numeric and handover.has_numpy and all(map(adapter_for, args)):
            raise Refusal(Reason.NEEDS_VALUE, "comparing objects that hold NumPy arrays")
    is_open = library.takes_arrays and not library.is_watched and "jax" not in library.packages
    if not (is_open and handover.numeric and handover.has_numpy and handover.can_be_repeated):
        return None
    if result is None and getattr(function, "__name__", "").startswith("assert"):
        if probes.certain_error(trace, function, args, kwargs):
            raise Refusal(Reason.NEEDS_VALUE, describe(function))
    may_differ = library.can_be_rewritten or not handover.tracers or type(result) is str
    eager = _eager_outcome(trace, function, args, kwargs) if may_differ else None
    if eager and type(result) is str and eager.values[0] != result:
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    return eager.values if eager and is_jaxs_only_here(result, eager.values[0]) else None


def is_jaxs_only_here(value: object, eager: object) -> bool:
    if isinstance(value, Tracer):
        return isinstance(eager, np.ndarray | np.generic | bool) and not hasattr(eager, "aval")
    twins = (_parts(eager) if isinstance(value, tuple | list | dict) else None) or {}
    return any(
        is_jaxs_only_here(v, twins[k]) for k, v in (_parts(value) or {}).items() if k in twins
    )


def _lent_by_outer_calls(trace: Trace) -> dict[int, object]:
    """A callback may ask the library for what that was given, as a layer asks for its weights."""
    return {
        key: original
        for outer in filter(None, (frame.handover for frame in trace.calls.frames))
        for key, (array, original) in outer.originals.items()
        if key not in outer.tracers and array is not getattr(original, "data", None)
    }


def _parts(value: object) -> Contents | None:
    return None if isinstance(value, jax.Array | StandIn | FunctionType | type) else parts_of(value)


def _eager_outcome(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> _Outcome | None:
    """None if the library rejects the made-up values."""
    is_watched = acting_library(function).is_watched
    if is_watched and trace.shadows.held.changed():  # It would work on this trace's contexts.
        return None
    for fill in (1, 2, 0):
        examples: dict[int, Any] = {}
        call = probes.example(trace, (function, args, kwargs), fill, examples)
        try:
            with _leaving_no_mark(trace, is_watched), probes.eagerly():
                return _Outcome((_without_running(*call), *call), examples)
        except Exception:
            continue
    return None


def _without_running(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """JAX's operations are only recorded. On made-up values they might print, or never end."""
    results = []

    def call() -> list[Any]:
        results.append(function(*args, **kwargs))
        return []

    jaxprs.record(call, [])
    return results[0]


@contextmanager
def _leaving_no_mark(trace: Trace, is_watched: bool) -> Iterator[None]:
    held = trace.shadows.held.as_it_is_now() if is_watched else None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if held:
            held.restore()


class _Comparison:
    """Goes through a traced outcome and the eager one side by side."""

    def __init__(self, lent: dict[int, tuple[Any, Any]], examples: dict[int, Any]) -> None:
        self._lent, self._examples, self._seen = lent, examples, set[int]()

    def _is_kept(self, original: StandIn, eager: Any) -> bool:
        example, layout = self._examples.get(id(original)), getattr(eager, _LAYOUT, None)
        is_same_memory = example is None or getattr(example, _LAYOUT) == layout
        return type(eager) is original.eager_type and is_same_memory

    def restored(self, value: Any, eager: object) -> Any:
        if id(value) in self._lent:
            original = self._lent[id(value)][1]
            return original if self._is_kept(original, eager) else value
        if id(value) in self._seen or type(value) is not type(eager):
            return value
        if not (parts := _parts(value)) or not (adapter := adapter_for(value)):
            return value
        if adapter.mutable:
            self._seen.add(id(value))
        twins = _parts(eager) or {}
        new = {key: self.restored(part, twins.get(key)) for key, part in parts.items()}
        if all(new[key] is part for key, part in parts.items()):
            return value
        if not adapter.mutable:
            return adapter.create(adapter.layout(value), new)
        adapter.write(value, new)
        return value
