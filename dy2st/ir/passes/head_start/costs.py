"""Which code runs on many lanes in little more time than on one.

Lanes that have ended are computed too. So an operation that the processor makes item by item could
cost eight times what it did.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import has_kind
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, product_sizes, size_of
from dy2st.ir.passes.kernels import is_plain_arithmetic
from dy2st.ir.passes.vectorizing.survey import has_plain_types
from dy2st.ir.primitives.loop import Loop

LANES = 32
FEWEST_LANES = 4
"""A step of all lanes takes about as long as so many steps of one."""
_WIDEST_LANE, _MOST_TERMS = 8, 32
_LONGEST = 400
"""Operations. They are compiled a second time for the lanes."""
_ONE_BY_ONE = frozenset("acos acosh asin asinh atan atan2 atanh cbrt pow rem tan".split())
_SLOW = frozenset("cos div erf exp expm1 log log1p logistic rsqrt sin sqrt tanh".split())
"""One lane waits long for these, so that its reads hardly count."""
_READS = (lax.dynamic_slice_p, lax.gather_p)


def reached_from(atoms: Collection[Atom], body: Sequence[Equation]) -> set[Atom]:
    reached = set(atoms)
    for equation in body:
        if not reached.isdisjoint(jaxprs.variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def _on_lanes(jaxpr: Jaxpr, varying: Collection[Atom]) -> list[Equation]:
    reached = reached_from(varying, jaxpr.eqns)
    return [equation for equation in jaxpr.eqns if equation.outvars[0] in reached]


def _is_plain(equation: Equation) -> bool:
    if not has_plain_types(equation):
        return False
    if equation.primitive is lax.dot_general_p:
        return math.prod(product_sizes(equation)) <= _MOST_TERMS
    return is_plain_arithmetic(equation)


def _is_one_by_one(equation: Equation) -> bool:
    name, last = equation.primitive.name, equation.invars[-1]
    if name in ("div", "rem") and has_kind(last.aval, "iu"):
        return not isinstance(last, core.Literal)
    return name in _ONE_BY_ONE or (name in ("cos", "sin") and last.aval.dtype != np.float32)


def fits_lanes(jaxpr: Jaxpr, varying: Collection[Atom]) -> bool:
    """Whether it is plain arithmetic on small values, where these inputs differ."""
    is_narrow = all(size_of(x) <= _WIDEST_LANE for x in reached_from(varying, jaxpr.eqns))
    return is_narrow and len(jaxpr.eqns) <= _LONGEST and all(map(_is_plain, jaxpr.eqns))


def gains_from_lanes(loop: Loop, constants_vary: Sequence[bool]) -> bool:
    varying = [*itertools.compress(loop.constant_inputs, constants_vary), *loop.carry_inputs]
    if not fits_lanes(loop.body, varying):
        return False
    body = _on_lanes(loop.body, varying)
    reads = [equation for equation in body if equation.primitive in _READS]
    slow = [e for e in body if e.primitive.name in _SLOW and has_kind(e.outvars[0].aval, "fc")]
    return not any(map(_is_one_by_one, body)) and (len(reads) <= len(slow) or _chases(loop, reads))


def _chases(loop: Loop, reads: list[Equation]) -> bool:
    """Whether what it reads decides where it reads next, as in a binary search or down a tree.

    Lanes then wait for memory together. A loop that reads item after item is faster as it is.
    """
    found = reached_from([read.outvars[0] for read in reads], loop.body.eqns)
    ends = zip(loop.carry_inputs, loop.carry_outputs, strict=True)
    led = [old for old, new in ends if isinstance(new, core.Var) and new in found]
    later = reached_from(led, loop.body.eqns)
    return any(not later.isdisjoint(jaxprs.variables(read.invars[1:])) for read in reads)
