"""Tracing a model once, into a pure function of its weights and inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.export.carrying import Carried
from dy2st.export.describing import UNKNOWN_TEXT, Describer, Unsavable
from dy2st.export.layouts import AS_SAVED, Layout
from dy2st.export.model_tracing import HostInput, ModelTracing
from dy2st.export.operands import inner_constants, sort_operands
from dy2st.export.overlaps import Use, uses_of
from dy2st.export.signature import Signature
from dy2st.export.size_watch import check_errors_are_real, refusing_silent_tests
from dy2st.export.values import Recipe
from dy2st.export.weights import Weights, name_of
from dy2st.function import writes
from dy2st.function.switch import enable_to_static_guard
from dy2st.function.tracing import Invocation, lock
from dy2st.ir.graph import Graph
from dy2st.staging.bounded_lists import unbounded
from dy2st.staging.exits import Exit, Raised, Restart
from dy2st.staging.forms import FormBuilder
from dy2st.staging.merge import same_contents
from dy2st.staging.records import TraceOptions
from dy2st.state.adapters.callables import cell_value

_LISTED = 5


@dataclass
class Successor:
    """The state that a call leaves."""

    layout: Layout
    arrays: list[Recipe]
    """For each leaf, a result of the program or an array of the state that it was given."""


@dataclass
class Description:
    """What the program's results mean. If there are `errors`, result 0 says which was raised."""

    result: Recipe
    taps: dict[str, Recipe]
    errors: list[dict[str, Any]]
    notes: list[str]
    """How the saved model differs from the original."""
    successors: list[Successor | None] = field(default_factory=list)
    """In a stateful model, for success and then for each error. None leaves the state as it is."""


@dataclass
class Capture:
    """A traced model. Its inputs are the model's, and then the arrays of its state."""

    description: Description
    input_types: Sequence[jax.ShapeDtypeStruct]
    result_types: list[Any]
    graph: Graph
    operands: list[int | str]
    wide_inputs: set[int]
    """These three are as in `Sorted`."""
    numpy_arrays: list[Use]

    @property
    def weight_names(self) -> list[str]:
        return [*dict.fromkeys(name for name in self.operands if isinstance(name, str))]

    def run(self, weights: Weights, stored: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """`stored` has an array for each of `weight_names`."""
        arrays = zip(self.weight_names, stored, strict=True)
        by_name = {name: weights.restore(name, array) for name, array in arrays}
        return self.graph(*(by_name[o] if isinstance(o, str) else inputs[o] for o in self.operands))


def capture(
    target: Any,
    signature: Signature,
    types: Sequence[jax.ShapeDtypeStruct],
    weights: Weights,
    with_taps: bool,
    max_list_length: int | None,
    layout: Layout | None = None,
) -> Capture:
    """The arrays that it reads are added to `weights`. With a `layout`, it keeps its state."""
    free = [size for t in types for size in t.shape if type(size) is not int]
    scope, start = free[0].scope if free else jax.export.SymbolicScope(), layout or AS_SAVED
    state_types = [start.leaves[index].array_type(scope) for index in start.taken]
    all_types, made = [*types, *state_types], list[Capture]()
    has_free_sizes = any(type(size) is not int for t in all_types for size in t.shape)

    def on_tracers(*tracers: Any) -> None:
        options = TraceOptions(taps={} if with_taps else None, dropped_effects=[])
        options.capacity = max_list_length or options.capacity
        inputs = [
            tracer if tracer.dtype == given.dtype else HostInput(str(spec.name), given)
            for tracer, given, spec in zip(tracers, types, signature.inputs, strict=True)
        ]
        on_host = [given for given in inputs if isinstance(given, HostInput)]
        invocation = Invocation(target, *signature.call_with(inputs))
        parameters = signature.parameter_labels(invocation.parameter_names())
        tracing = ModelTracing(invocation, options, on_host, parameters, start, state_types)

        def finish(exits: list[Exit]) -> tuple[list[Any], Description]:
            if not max_list_length and (refusal := unbounded(exits)):
                raise refusal
            describer = Describer(tracing.trace)
            description = _describe(describer, exits, has_free_sizes)
            if changed := _changed(tracing.carried, exits[-1], keeps_state=layout is not None):
                description.notes.append(changed)
            for exit in () if layout is None else (exits[-1], *exits[:-1]):
                description.successors.append(_successor(tracing, exit, describer))
            return describer.arrays, description

        graph, description = tracing.run(finish)
        used = sort_operands(tracing.trace, graph, [*inputs, *state_types], weights)
        if size := inner_constants(used.graph.jaxpr):
            description.notes.append(
                f"{size} bytes of arrays that a jax.jit function closes over are stored in the "
                "program, not among the weights"
            )
        result_types = [atom.aval for atom in used.graph.jaxpr.outvars]
        made.append(Capture(description, all_types, result_types, *used, uses_of(tracing.trace)))

    with lock, enable_to_static_guard(True), refusing_silent_tests():
        with jax.check_tracer_leaks(False):
            jax.make_jaxpr(on_tracers)(*map(_as_jax_takes_it, types))
    return made[0]


def _as_jax_takes_it(given: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(given.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(given.shape, dtype)


def _successor(tracing: ModelTracing, exit: Exit, describer: Describer) -> Successor | None:
    """None if the call is refused for a limit that eager mode does not have."""
    if isinstance(exit.kind, Raised) and issubclass(exit.kind.type, Restart):
        return None
    outcome = tracing.carried.after(exit)
    kept = {id(array): index for index, array in enumerate(tracing.state)}
    try:
        arrays = [
            {"kept": kept[id(array)]} if id(array) in kept else {"array": describer.slot(array)}
            for array in outcome.arrays
        ]
    except Unsavable as what:
        raise Refusal(Reason.UNSUPPORTED, f"keeping state that holds {what}") from None
    return Successor(outcome.layout, arrays)


def _describe(describer: Describer, exits: list[Exit], has_free_sizes: bool) -> Description:
    trace, (*pending, last) = describer.trace, exits
    if has_free_sizes:
        check_errors_are_real(trace)
    if isinstance(last.kind, Raised):
        site = last.kind.traceback[-1] if last.kind.traceback else None
        args = ", ".join(arg for arg in getattr(last.value, "args", ()) if type(arg) is str)
        raise ConversionError(
            f"it raises {last.kind.type.__name__} for all inputs that fit input_spec"
            + (f": {args}" if args else "")
            + (f"\n{site}" if site else "")
        )
    if trace.notes.raises_by_callback:
        subject = "saving an exception that is raised inside a JAX transformation or a lax loop"
        raise Refusal(Reason.UNSUPPORTED, subject)
    if pending:
        describer.slot(sum(jnp.where(e.taken, code, 0) for code, e in enumerate(pending, 1)))
    result = describer.result(last.value)
    cells = (trace.options.taps or {}).items()
    taps = {name: describer.tap(name, cell_value(cell)) for name, cell in cells}
    errors = [describer.error(exit) for exit in pending]
    notes = []
    if trace.options.dropped_effects:
        places = _listing([_place(site) for site in trace.options.dropped_effects])
        notes.append(f"the saved model leaves out what is printed or logged at {places}")
    if describer.incomplete_messages:
        places = _listing(describer.incomplete_messages)
        notes.append(f"part of the message raised at {places} is shown as {UNKNOWN_TEXT}")
    return Description(result, taps, errors, notes)


def _changed(carried: Carried, exit: Exit, keeps_state: bool) -> str | None:
    """A note on the writes that the saved model leaves out."""
    trace = carried.trace
    if keeps_state:
        written = [trace.shadows.origins.get(key) for key in trace.root.start.saved]
        names = [
            origin.source.label
            for origin in filter(None, written)
            if carried.is_callers(origin.source)
            and not same_contents(trace.journal.read(origin.shadow), origin.initial)
        ]
        return f"the saved model does not change its input {_listing(names)}" if names else None
    try:
        names = [name_of(w.label) for w in writes.writes_of(trace, FormBuilder(trace, exit.state))]
    except Refusal:  # What it stores cannot be rebuilt, which a saved model has no need to do.
        names = ["its own state"]
    if not names:
        return None
    return (
        f"the model changes {_listing(names)}; the saved model does not, so each call starts from "
        "the state at saving (for dropout or batch norm, switch to evaluation mode first; to keep "
        "the changes, pass stateful=True)"
    )


def _place(site: Site | None) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site else "an unknown line"


def _listing(names: list[str]) -> str:
    names = [*dict.fromkeys(names)]
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
