"""Which floats reach an *edge*, where their last bit can change a result by much.

That is a comparison, a cast to an integer, a root of what may be 0 and the like. A sum over an axis
or a `tanh` on the way has a rounding of its own, after which that bit is lost in any case.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import compress

import jax.numpy as jnp
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import CALLS, LOOPS
from dy2st.ir.primitives.at_width import at_width_p
from dy2st.ir.primitives.loop import Loop, loop_p

Flags = tuple[bool, ...]
"""For each result of a jaxpr, whether it reaches an edge outside."""

_EDGES = frozenset(
    """acos acosh asin atan2 atanh ceil floor log log1p pow rem round rsqrt sign sort sqrt
    top_k""".split()
)
_BLURRING = frozenset(
    """conv_general_dilated cos dot_general erf erfc exp expm1 fft logistic reduce_sum sin tan
    tanh""".split()
)
ONCE_THROUGH = CALLS - LOOPS | {at_width_p.name}


def is_real(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.floating))


def at_edges(jaxpr: Jaxpr, flags: Flags) -> set[Atom]:
    return _finder(flags)(jaxpr)


@functools.lru_cache(maxsize=256)
def _finder(flags: Flags) -> Callable[[Jaxpr], set[Atom]]:
    @jaxprs.once_per_jaxpr
    def find(jaxpr: Jaxpr) -> set[Atom]:
        found = {*jaxprs.variables([*compress(jaxpr.outvars, flags)])}
        for equation in reversed(jaxpr.eqns):
            found.update(filter(is_real, jaxprs.variables([*_operands(equation, found)])))
        return found

    return find


def inner_flags(equation: Equation, found: set[Atom]) -> Flags:
    """Those of the jaxprs in it. A loop's carry may reach an edge on a later trip."""
    flags = tuple(var in found for var in equation.outvars)
    if equation.primitive is not loop_p:
        return flags
    loop = Loop.of(equation.invars, equation.params)
    while True:
        inside = at_edges(loop.body, (False, *flags))
        carried = [var in inside for var in loop.carry_inputs] + [False] * len(loop.rows)
        if (more := tuple(map(max, flags, carried))) == flags:
            return False, *flags
        flags = more


def _operands(equation: Equation, found: set[Atom]) -> Iterator[Atom]:
    name, operands = equation.primitive.name, equation.invars
    if equation.primitive is loop_p:
        loop, flags = Loop.of(operands, equation.params), inner_flags(equation, found)
        inside = at_edges(loop.body, flags)
        yield from compress(loop.constants, [var in inside for var in loop.constant_inputs])
        yield from compress(loop.carries, flags[1 : 1 + len(loop.carries)])
    elif name in ONCE_THROUGH:
        for inner in jaxprs.inner_jaxprs(equation):
            inside = at_edges(inner, inner_flags(equation, found))
            pairs = zip(reversed(operands), reversed(inner.invars), strict=False)
            yield from (operand for operand, var in pairs if var in inside)
    elif name in _EDGES or not any(map(is_real, equation.outvars)):
        yield from operands
    elif name not in _BLURRING and not found.isdisjoint(equation.outvars):
        yield from operands
    elif equation.primitive is lax.div_p:
        yield operands[1]
