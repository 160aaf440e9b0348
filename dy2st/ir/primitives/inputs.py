"""Inputs that a trace discovers as it goes.

JAX wants a function's inputs before tracing it, but which outside arrays a function reads is known
only afterwards. So each read binds a marker primitive, and the markers become inputs at the end.
"""

from typing import Any

from jax.extend import core

from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import JaxTrace
from dy2st.ir.jaxprs import ArrayType

_input = core.Primitive("dy2st_input")
_input.def_abstract_eval(lambda *, array_type, index: array_type)


def new_input(root: JaxTrace, array_type: ArrayType, index: int) -> Any:
    with core.set_current_trace(root):
        return _input.bind(array_type=array_type, index=index)


def with_inputs(graph: Graph) -> Graph:
    """Turn the markers into inputs, in the order in which they were made."""
    jaxpr = graph.jaxpr
    inputs = [*jaxpr.invars]  # From JAX 0.12 the constants are among these.
    inputs += [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is _input]
    equations = [eqn for eqn in jaxpr.eqns if eqn.primitive is not _input]
    info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return Graph(jaxpr.replace(invars=inputs, eqns=equations, debug_info=info), graph.constants)
