"""Puts the bodies of `jit` and other calls in their place, before jax2onnx sees them.

jax2onnx 0.17 cannot convert a `jit` equation of JAX 0.12, and `relu` and `where` each make one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from dy2st.ir import passes
from dy2st.ir.graph import Graph

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_CONTROL_FLOW = ("cond", "while", "scan")


def inlined(graph: Graph, types: Sequence[jax.ShapeDtypeStruct]) -> Graph:
    jaxpr = passes.finished(graph.jaxpr, passes.Use.RUN)
    return Graph.trace(functools.partial(_replay, jaxpr, graph.constants), *types)


def _replay(jaxpr: core.Jaxpr, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
        return _replay(body.jaxpr, body.consts, *operands)
    if primitive is core.primitives.remat_p:
        return _replay(params["jaxpr"], (), *operands)
    if primitive.name in _CONTROL_FLOW:
        params = {name: _inlined_parameter(value) for name, value in params.items()}
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _inlined_parameter(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_inlined_parameter, value))
    if not isinstance(value, core.ClosedJaxpr):
        return value
    return jax.make_jaxpr(functools.partial(_replay, value.jaxpr, value.consts))(*value.in_avals)
