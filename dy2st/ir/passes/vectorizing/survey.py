"""What a loop's operations would be like on all trips at once, to tell whether that pays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Equation, Jaxpr, product_sizes, size_of
from dy2st.ir.passes import kernels
from dy2st.ir.passes.vectorizing.dependence import Plan
from dy2st.ir.placement import work_of
from dy2st.ir.primitives.loop import Loop, loop_p

_IN_CACHE, _MOST_IN_AN_ARM = 2**20, 256
_LARGE_MATRIX, _TINY_SIDE = 2**14, 8
_FUNCTIONS = frozenset("cos erf exp expm1 log log1p logistic pow sin tanh".split())
"""XLA computes several of these at once, but only along an array."""
_CURVED = _FUNCTIONS | {"div", "integer_pow", "mul", "rsqrt", "sqrt", "square"}
_HEAVY = frozenset(("dot_general", "cumsum"))
_CALLS = frozenset(("jit", "custom_jvp_call"))
_WINDOWS = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}
"""With the place of their first index."""


@dataclass
class Survey:
    """What the operations on batched values are like."""

    largest: float = 0
    gains: bool = False
    """Whether one is much faster on many items at once."""
    multiplies: bool = False
    has_slopes: bool = False
    """Whether one is a product, a quotient or a function of floats."""
    gathers: bool = False
    suits_arrays: bool = True

    def add_body(self, body: Jaxpr, plan: Plan) -> None:
        for equation in body.eqns:
            result = equation.outvars[0]
            if result in plan.inner:
                self.add_body(equation.params["body"], plan.inner[result])
            if any(map(plan.is_batched, equation.outvars)):
                self.largest = max(
                    self.largest, *map(size_of, filter(plan.is_batched, equation.outvars))
                )
                if result not in plan.inner and result not in plan.sweeps:
                    self._add(equation, [*map(plan.varies, equation.invars)])

    def _add(self, equation: Equation, are_varying: Sequence[bool]) -> None:
        name = equation.primitive.name
        if name in _CALLS:
            for body in jaxprs.inner_jaxprs(equation):
                pairs = zip(body.invars, are_varying, strict=True)
                plan = Plan({var for var, varies in pairs if varies})
                for inner in body.eqns:
                    if any(map(plan.varies, inner.invars)):
                        plan.batched.update(inner.outvars)
                self.add_body(body, plan)
        elif name in _WINDOWS:
            self.gathers |= any(are_varying[_WINDOWS[name] :])
        else:
            self.suits_arrays &= name in _HEAVY or kernels.is_plain_arithmetic(equation)
            self.multiplies |= equation.primitive is lax.dot_general_p
            self.has_slopes |= name in _CURVED and equation.outvars[0].aval.dtype.kind == "f"
            self.gains |= _gains_from_batching(equation, are_varying)


def has_plain_types(equation: Equation) -> bool:
    """Fixed shapes, on no mesh. Under `vmap`, keys but the default kind draw other numbers."""
    types = jaxprs.types_of([*equation.invars, *equation.outvars])
    is_fixed = all(type(n) is int for t in types for n in t.shape)
    is_fixed &= all(t.sharding.mesh.empty for t in types)
    return is_fixed and all(
        isinstance(t.dtype, np.dtype) or str(t.dtype) == "key<fry>" for t in types
    )


def _gains_from_batching(equation: Equation, are_varying: Sequence[bool]) -> bool:
    """A library call for each trip, or a large matrix that each trip would read again."""
    if equation.primitive is not lax.dot_general_p:
        return equation.primitive.name in _FUNCTIONS
    pairs = zip(equation.invars, are_varying, strict=True)
    is_reread = any(size_of(atom) >= _LARGE_MATRIX for atom, varies in pairs if not varies)
    return is_reread or min(product_sizes(equation)[1:3]) > _TINY_SIDE


def has_a_costly_arm(body: Jaxpr) -> bool:
    """One that gains little from being computed for all trips, and loses much if few take it."""
    branches = (e for e in jaxprs.equations(body) if e.primitive is lax.cond_p)
    arms = (arm for branch in branches for arm in jaxprs.inner_jaxprs(branch))
    return any(work_of(arm)[1] > _MOST_IN_AN_ARM and not _reads_a_matrix(arm) for arm in arms)


def _reads_a_matrix(arm: Jaxpr) -> bool:
    """Its products for all trips become one, which is several times faster."""
    products = (e for e in jaxprs.equations(arm) if e.primitive is lax.dot_general_p)
    return any(atom.aval.ndim > 1 for e in products for atom in e.invars)


def _with_inner(equation: Equation) -> Iterator[Equation]:
    yield equation
    for body in jaxprs.inner_jaxprs(equation):
        yield from jaxprs.equations(body)


def _is_light(equation: Equation) -> bool:
    name = equation.primitive.name
    return name in ("jit", "dynamic_update_slice", loop_p.name) or (
        kernels.is_plain_arithmetic(equation) and name not in _FUNCTIONS
    )


def survey_of(loop: Loop, plan: Plan, room: int = _IN_CACHE) -> Survey | None:
    """None if a value would have more than `room` elements, or most work would stay in a loop."""
    survey = Survey()
    survey.add_body(loop.body, plan)
    serial = [e for e in loop.body.eqns if plan.is_serial(e.outvars[0])]
    is_light = all(_is_light(inner) for equation in serial for inner in _with_inner(equation))
    fits = 0 < survey.largest * loop.length <= room
    return survey if is_light and fits and survey.suits_arrays else None
