"""Tracing a model once, into a pure function of its weights and inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.export.describing import UNKNOWN_TEXT, Describer
from dy2st.export.signature import Signature
from dy2st.export.size_watch import check_errors_are_real, refusing_silent_tests
from dy2st.export.values import Recipe
from dy2st.export.weights import Weights, name_of
from dy2st.function import writes
from dy2st.function.switch import enable_to_static_guard
from dy2st.function.tracing import Invocation, Tracing, lock
from dy2st.ir.jax_compat import Graph, Tracer
from dy2st.staging.bounded_lists import unbounded
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.forms import FormBuilder
from dy2st.staging.records import TraceOptions
from dy2st.staging.trace import Trace
from dy2st.state.adapters.callables import cell_value

_SMALL = 16
"""A constant with no more elements is part of the program, not a weight."""
_LISTED = 5


@dataclass
class Description:
    """What the program's results mean. If there are `errors`, result 0 says which was raised."""

    result: Recipe
    taps: dict[str, Recipe]
    errors: list[dict[str, Any]]
    notes: list[str]
    """How the saved model differs from the original."""


@dataclass
class Capture:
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


def capture(
    target: Any,
    signature: Signature,
    types: Sequence[jax.ShapeDtypeStruct],
    weights: Weights,
    with_taps: bool,
    max_list_length: int | None,
) -> Capture:
    """The arrays that it reads are added to `weights`."""
    has_free_sizes = any(type(size) is not int for t in types for size in t.shape)
    made: list[Capture] = []

    def on_tracers(*inputs: Any) -> None:
        options = TraceOptions(taps={} if with_taps else None, dropped_effects=[])
        options.capacity = max_list_length or options.capacity
        tracing = Tracing(Invocation(target, *signature.call_with(inputs)), options)

        def finish(exits: list[Exit]) -> tuple[list[Any], Description]:
            if not max_list_length and (refusal := unbounded(exits)):
                raise refusal
            return _describe(tracing.trace, exits, has_free_sizes)

        graph, description = tracing.run(finish)
        made.append(_assemble(tracing.trace, graph, description, inputs, types, weights))

    with lock, enable_to_static_guard(True), refusing_silent_tests():
        with jax.check_tracer_leaks(False):
            jax.make_jaxpr(on_tracers)(*types)
    return made[0]


def _describe(
    trace: Trace, exits: list[Exit], has_free_sizes: bool
) -> tuple[list[Any], Description]:
    *pending, last = exits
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
    describer = Describer(trace)
    if pending:
        describer.slot(sum(jnp.where(e.taken, code, 0) for code, e in enumerate(pending, 1)))
    result = describer.result(last.value)
    cells = (trace.options.taps or {}).items()
    taps = {name: describer.tap(name, cell_value(cell)) for name, cell in cells}
    errors = [describer.error(exit) for exit in pending]
    notes = [*trace.notes.warnings]
    if changed := _changed(trace, last):
        notes.append(
            f"the model changes {_listing(changed)}; the saved model does not, so each call starts "
            "from the state at saving (for dropout or batch norm, switch to evaluation mode first)"
        )
    if trace.options.dropped_effects:
        places = _listing([_place(site) for site in trace.options.dropped_effects])
        notes.append(f"the saved model leaves out what is printed or logged at {places}")
    if describer.incomplete_messages:
        places = _listing(describer.incomplete_messages)
        notes.append(f"part of the message raised at {places} is shown as {UNKNOWN_TEXT}")
    return describer.arrays, Description(result, taps, errors, notes)


def _changed(trace: Trace, exit: Exit) -> list[str]:
    try:
        changes = writes.writes_of(trace, FormBuilder(trace, exit.state))
    except Refusal:  # What it stores cannot be rebuilt, which a saved model has no need to do.
        return ["its own state"]
    return [name_of(change.label) for change in changes]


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
