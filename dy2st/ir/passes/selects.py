"""A `cond` whose arms are cheap, as computing both and selecting, which XLA can fuse."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import select
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.rewriting import Builder, rewrite

_MAX_CHEAP_ELEMENTS, _MAX_CHEAP_EQUATIONS = 1024, 96
LONGEST_CHAIN = 32
"""XLA can take minutes to fuse a longer chain of selects."""
_CHEAP = frozenset(
    """abs add and broadcast_in_dim ceil clamp concatenate convert_element_type copy div dy2st_gate
    dynamic_slice dynamic_update_slice eq floor ge gt integer_pow is_finite jit le lt max
    min mul name ne neg not or reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum rem reshape round select_n shift_left shift_right_arithmetic
    shift_right_logical sign slice sqrt square squeeze stop_gradient sub xor""".split()
)
_FREE = frozenset(("jit", "name", "stop_gradient", "dy2st_gate"))


def _is_cheap(jaxpr: Jaxpr) -> bool:
    elements = count = 0
    for equation in jaxprs.equations(jaxpr):
        name = equation.primitive.name
        if name not in _CHEAP:
            return False
        sizes = [math.prod(var.aval.shape) for var in (*equation.outvars, *equation.invars[:1])]
        if not all(type(size) is int for size in sizes):
            return False
        if name not in _FREE:
            elements, count = elements + (sizes[0] if "slice" in name else max(sizes)), count + 1
        if elements > _MAX_CHEAP_ELEMENTS or count > _MAX_CHEAP_EQUATIONS:
            return False
    return True


def _is_plain_cond(equation: Equation) -> bool:
    """`lax.platform_dependent` is a `cond` too, with a further parameter."""
    is_cond = equation.primitive is primitives.cond_p and len(equation.params) == 1
    return is_cond and not equation.effects and not any(map(jaxprs.is_ref, equation.invars))


def _computes(equation: Equation) -> bool:
    body = (e for arm in jaxprs.inner_jaxprs(equation) for e in arm.eqns)
    return any(not e.primitive.name == "convert_element_type" for e in body)


def _longest_chain(jaxpr: Jaxpr) -> int:
    depths: dict[Atom, int] = {}
    for equation in jaxpr.eqns:
        depth = max((depths.get(var, 0) for var in jaxprs.variables(equation.invars)), default=0)
        depth += _is_plain_cond(equation) and _computes(equation)
        depths.update(dict.fromkeys(equation.outvars, depth))
    return max(depths.values(), default=0)


def _selected(arms: Any, index: Any, *operands: Any) -> list[Any]:
    results = [_masked_arm(arm, index, number, operands) for number, arm in enumerate(arms)]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _masked_arm(arm: Any, index: Any, number: int, operands: Any) -> list[Any]:
    """An arm that is not taken gets no gradient, so that it cannot contribute a NaN."""
    read = set(jaxprs.variables([atom for e in arm.jaxpr.eqns for atom in e.invars]))
    is_taken = functools.cache(lambda: index == index.dtype.type(number))
    inputs = [
        select(is_taken(), x, lax.stop_gradient(x))
        if var in read and jnp.issubdtype(x.dtype, jnp.inexact)
        else x
        for var, x in zip(arm.jaxpr.invars, operands, strict=True)
    ]
    return widths.run(jaxprs.opened(arm.jaxpr), *arm.consts, *inputs)


def _as_select(is_long: bool, builder: Builder, equation: Equation) -> list[Atom] | None:
    if not _is_plain_cond(equation) or (is_long and _computes(equation)):
        return None
    if not all(map(_is_cheap, jaxprs.inner_jaxprs(equation))):
        return None
    arms, (index, *operands) = equation.params["branches"], equation.invars
    maker = builder.maker(index)
    if maker and maker.primitive.name == "convert_element_type" and len(arms) == 2:
        index = maker.invars[0] if maker.invars[0].aval.dtype == bool else index
    return builder.replace(equation, functools.partial(_selected, arms), [index, *operands])


@jaxprs.once_per_jaxpr
def select_cheap_arms(jaxpr: Jaxpr) -> Jaxpr:
    is_long = len(jaxpr.eqns) >= LONGEST_CHAIN and _longest_chain(jaxpr) >= LONGEST_CHAIN
    return rewrite(jaxpr, functools.partial(_as_select, is_long), select_cheap_arms)
