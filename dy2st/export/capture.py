"""Tracing a model once, into a pure function of its weights and inputs."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.export.carrying import Carried
from dy2st.export.describing import UNKNOWN_TEXT, Describer, Unsavable
from dy2st.export.layouts import AS_SAVED, Layout
from dy2st.export.signature import Signature
from dy2st.export.size_watch import check_errors_are_real, refusing_silent_tests
from dy2st.export.values import Recipe
from dy2st.export.weights import Weights, name_of
from dy2st.function import writes
from dy2st.function.switch import enable_to_static_guard
from dy2st.function.tracing import Invocation, Tracing, lock
from dy2st.host.expressions import Code
from dy2st.ir.jax_compat import Graph, Tracer
from dy2st.ir.primitives.inputs import new_input
from dy2st.staging.bounded_lists import unbounded
from dy2st.staging.exits import Exit, Raised, Restart
from dy2st.staging.forms import FormBuilder
from dy2st.staging.merge import same_contents
from dy2st.staging.records import TraceOptions
from dy2st.staging.trace import Trace
from dy2st.state.adapters.callables import cell_value
from dy2st.state.shadows import Input

_SMALL = 16
"""A constant with no more elements is part of the program, not a weight."""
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
    graph: Graph
    input_types: Sequence[jax.ShapeDtypeStruct]
    result_types: list[Any]
    operands: list[int | str] = field(default_factory=list)
    """For each input of the graph, the index of a model's input or the name of a weight."""

    @property
    def weight_names(self) -> list[str]:
        return [*dict.fromkeys(name for name in self.operands if isinstance(name, str))]

    def run(self, weights: Weights, stored: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """`stored` has an array for each of `weight_names`."""
        arrays = zip(self.weight_names, stored, strict=True)
        by_name = {name: weights.restore(name, array) for name, array in arrays}
        return self.graph(*(by_name[o] if isinstance(o, str) else inputs[o] for o in self.operands))


@dataclass
class _CarryingTracing(Tracing):
    """Starts from the state that earlier calls have left."""

    layout: Layout = AS_SAVED
    state_types: Sequence[jax.ShapeDtypeStruct] = ()
    parameters: Collection[str] = ()

    def _call(self) -> Any:
        shadows, self.state = self.trace.shadows, list[jax.Array]()
        for index, given in enumerate(self.state_types):
            array_type = jax.core.ShapedArray(given.shape, given.dtype, weak_type=given.weak_type)
            tracer = new_input(self.trace.root.jax_trace, array_type, len(shadows.inputs))
            source = shadows.reads.define(Code("state[{}]", index), "the state")
            shadows.inputs[source] = Input(source, tracer, given)
            self.state.append(tracer)
        self.carried = Carried(self.trace, self.layout, self.parameters)
        self.carried.install(self.state)
        return super()._call()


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

    def on_tracers(*inputs: Any) -> None:
        options = TraceOptions(taps={} if with_taps else None, dropped_effects=[])
        options.capacity = max_list_length or options.capacity
        invocation = Invocation(target, *signature.call_with(inputs))
        parameters = signature.parameter_labels(invocation.parameter_names())
        tracing = _CarryingTracing(
            invocation, options, layout=start, state_types=state_types, parameters=parameters
        )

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
        given = [*inputs, *state_types]
        made.append(_assemble(tracing.trace, graph, description, given, all_types, weights))

    with lock, enable_to_static_guard(True), refusing_silent_tests():
        with jax.check_tracer_leaks(False):
            jax.make_jaxpr(on_tracers)(*types)
    return made[0]


def _successor(tracing: _CarryingTracing, exit: Exit, describer: Describer) -> Successor | None:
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
    notes = [*trace.notes.warnings]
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


def _assemble(
    trace: Trace,
    graph: Graph,
    description: Description,
    inputs: Sequence[Any],
    types: Sequence[jax.ShapeDtypeStruct],
    weights: Weights,
) -> Capture:
    """Sort the graph's operands into inputs, weights and small constants, and drop unused ones."""
    jaxpr = graph.jaxpr
    lifted = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    pruned, used = partial_eval.dce_jaxpr(lifted, [True] * len(jaxpr.outvars))
    reads: list[tuple[str | None, Any]] = [(None, constant) for constant in graph.constants]
    reads += [(entry.source.label, entry.real) for entry in trace.shadows.inputs.values()]
    positions = {id(tracer): index for index, tracer in enumerate(inputs)}
    operands: list[int | str] = []
    fixed: dict[int, Any] = {}
    for index, (label, real) in enumerate(r for r, keep in zip(reads, used, strict=True) if keep):
        if id(real) in positions:
            operands.append(positions[id(real)])
        elif isinstance(real, Tracer):
            raise Refusal(Reason.UNDER_TRANSFORMATION, f"saving {label or 'an array'}")
        elif label is None and jnp.size(real) <= _SMALL:
            fixed[index] = real
        else:
            operands.append(weights.add(label, real))

    def call(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        count = len(arrays) + len(fixed)
        return Graph(pruned, [])(*(fixed[i] if i in fixed else next(rest) for i in range(count)))

    if size := _inner_constants(pruned):
        description.notes.append(
            f"{size} bytes of arrays that a jax.jit function closes over are stored in the "
            "program, not among the weights"
        )
    avals = [var.aval for index, var in enumerate(pruned.invars) if index not in fixed]
    result_types = [var.aval for var in pruned.outvars]
    return Capture(description, Graph.trace(call, *avals), types, result_types, operands)


def _inner_constants(jaxpr: Any) -> int:
    size = 0
    for equation in jaxpr.eqns:
        constants = getattr(equation.params.get("jaxpr"), "consts", ())
        size += sum(c.size * c.dtype.itemsize for c in constants if jnp.size(c) > _SMALL)
        size += sum(map(_inner_constants, core.jaxprs_in_params(equation.params)))
    return size
