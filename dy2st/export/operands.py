"""Sorting what a traced model reads into its inputs, its weights and small constants."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dy2st.errors import Reason, Refusal
from dy2st.export.weights import Weights
from dy2st.ir import jaxprs, widths
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.jaxprs import Jaxpr
from dy2st.staging.trace import Trace

_SMALL = 16
"""A constant with no more elements is part of the program, not a weight."""


class Sorted(NamedTuple):
    """A graph that takes only what it uses."""

    graph: Graph
    operands: list[int | str]
    """For each input of the graph, the index of a model's input or the name of a weight."""
    wide_inputs: set[int]
    """The model's inputs of which it uses 64 bits."""


def sort_operands(trace: Trace, graph: Graph, inputs: Sequence[object], weights: Weights) -> Sorted:
    """`inputs` are what the trace has as the real values of the model's inputs."""
    jaxpr, used = jaxprs.pruned(graph.jaxpr, [True] * len(graph.jaxpr.outvars))
    reads: list[tuple[str | None, Any]] = [(None, constant) for constant in graph.constants]
    reads += [(entry.source.label, entry.real) for entry in trace.shadows.inputs.values()]
    reads = [read for read, is_used in zip(reads, used, strict=True) if is_used]
    positions = {id(given): index for index, given in enumerate(inputs)}
    needs_width = _needing_width(jaxpr)
    operands: list[int | str] = []
    fixed, types, wide_inputs = dict[int, Any](), list[Any](), set[int]()
    for index, (var, (label, real)) in enumerate(zip(jaxpr.invars, reads, strict=True)):
        array_type = var.aval
        if id(real) in positions:
            operands.append(positions[id(real)])
            wide_inputs |= {positions[id(real)]} if var in needs_width else set()
        elif isinstance(real, Tracer):
            raise Refusal(Reason.UNDER_TRANSFORMATION, f"saving {label or 'an array'}")
        elif label is None and np.size(real) <= _SMALL:
            fixed[index] = real
            continue
        else:
            if widths.is_wide(array_type.dtype) and var not in needs_width:
                array_type = array_type.update(dtype=_narrow(array_type.dtype))
            operands.append(weights.add(label, real, array_type.dtype))
        types.append(array_type)

    def call(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        given = [fixed[i] if i in fixed else next(rest) for i in range(len(reads))]
        return Graph(jaxpr, [])(*given)  # What was narrowed is only converted, from any dtype.

    return Sorted(Graph.trace(call, *types), operands, wide_inputs)


def _narrow(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return jax.dtypes.canonicalize_dtype(dtype)


def _needing_width(jaxpr: Jaxpr) -> set[core.Var]:
    """The 64-bit values that are not just handed to JAX, which takes 32 bits of them."""
    uses = [(None, jaxpr.outvars), *((equation, equation.invars) for equation in jaxpr.eqns)]
    return {
        var
        for equation, atoms in uses
        for var in jaxprs.variables(atoms)
        if widths.is_wide(getattr(var.aval, "dtype", None))
        and not (
            equation is not None
            and equation.primitive is core.primitives.convert_element_type_p
            and equation.params["new_dtype"] == _narrow(var.aval.dtype)
        )
    }


def inner_constants(jaxpr: Jaxpr) -> int:
    """The bytes of the arrays that `jax.jit` functions close over."""
    size = 0
    for equation in jaxpr.eqns:
        constants = getattr(equation.params.get("jaxpr"), "consts", ())
        size += sum(c.size * c.dtype.itemsize for c in constants if jnp.size(c) > _SMALL)
        size += sum(map(inner_constants, core.jaxprs_in_params(equation.params)))
    return size
