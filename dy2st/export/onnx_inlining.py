"""Rewrites a graph into what jax2onnx 0.17 can convert.

It cannot convert a `jit` equation of JAX 0.12, which `relu` and `where` each make, so the bodies of
calls are put in their place. Nor can it mix `float32` with `float64`.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dy2st.ir import jaxprs, passes, widths
from dy2st.ir.graph import Graph
from dy2st.ir.primitives.at_width import at_width_p
from dy2st.ir.primitives.fence import fence_p

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_CONTROL_FLOW = ("cond", "while", "scan")
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Inlined:
    """A graph as a function of JAX's own operations alone."""

    def __init__(self, graph: Graph) -> None:
        self._jaxpr, self._constants = passes.finished(graph.jaxpr, passes.Use.RUN), graph.constants
        made = {v.aval.dtype for e in jaxprs.equations(self._jaxpr) for v in e.outvars}
        taken = [var.aval.dtype for var in self._jaxpr.invars[len(graph.constants) :]]
        self.narrows = {_SINGLE, _DOUBLE} <= {*made, *taken} and _DOUBLE not in taken
        """Whether it computes in `float32` what the graph computes in `float64`."""
        self.is_double = any(map(widths.is_wide, taken)) or (_DOUBLE in made and not self.narrows)
        """Whether jax2onnx must be in its 64-bit mode."""

    def __call__(self, *inputs: Any) -> list[Any]:
        with widths.wide() if widths.has_wide_values(self._jaxpr) else contextlib.nullcontext():
            return self._replay(self._jaxpr, self._constants, *inputs)

    def _replay(self, jaxpr: core.Jaxpr, constants: Sequence[Any], *inputs: Any) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Any:
            value = atom.val if isinstance(atom, core.Literal) else values[atom]
            is_constant = not isinstance(value, jax.core.Tracer)
            narrows = self.narrows and is_constant and atom.aval.dtype == _DOUBLE
            return np.asarray(value, _SINGLE) if narrows else value

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
            return self._replay(body.jaxpr, body.consts, *operands)
        if primitive is fence_p:
            return operands
        if primitive in (core.primitives.remat_p, at_width_p):
            return self._replay(params["jaxpr"], (), *operands)
        change = self._inlined if primitive.name in _CONTROL_FLOW else self._dtype
        params = {name: change(value) for name, value in params.items()}
        with equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _dtype(self, value: Any) -> Any:
        is_double = isinstance(value, np.dtype) and value == _DOUBLE
        return _SINGLE if self.narrows and is_double else value

    def _inlined(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._inlined, value))
        if not isinstance(value, core.ClosedJaxpr):
            return value
        types = [given.update(dtype=self._dtype(given.dtype)) for given in value.in_avals]
        return jax.make_jaxpr(functools.partial(self._replay, value.jaxpr, value.consts))(*types)
