"""A loop whose trips need little of one another, as operations on whole arrays.

    for i in range(n):                      out[:n] = vmap(f)(x[:n])
        out[i] = f(x[i])

`dependence.py` says what can be done at once, `lockstep.py` does it, and this file says where it
pays. A nest goes from the inside out. An inner loop that must stay is run for all outer trips
together. What is added up is still added in order, so that it rounds as it did.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.integers import Integers
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes import kernels
from dy2st.ir.passes.selects import select_all_arms
from dy2st.ir.passes.small_algebra import product_sizes
from dy2st.ir.passes.vectorizing.dependence import Plan, plan_of
from dy2st.ir.passes.vectorizing.lockstep import in_lockstep
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, rewrite, value_of

_FEWEST_TRIPS, _MAX_ELEMENTS = 4, 2**20
_LARGE_MATRIX, _TINY_SIDE = 2**14, 8
_FUNCTIONS = frozenset("cos erf exp expm1 log log1p logistic pow sin tanh".split())
"""XLA computes several of these at once, but only along an array."""
_HEAVY = frozenset(("dot_general", "cumsum", "dy2st_gate"))
_CALLS = frozenset(("jit", "custom_jvp_call"))
_WINDOWS = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}
"""With the place of their first index."""
_Choice = Callable[[Loop, Integers], tuple[Loop, Plan] | None]


@dataclass
class _Survey:
    """What the operations on batched values are like."""

    largest: float = 0
    gains: bool = False
    """Whether one is much faster on many items at once."""
    multiplies: bool = False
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
            self.gains |= _gains_from_batching(equation, are_varying)


def _gains_from_batching(equation: Equation, are_varying: Sequence[bool]) -> bool:
    """A library call for each trip, or a large matrix that each trip would read again."""
    if equation.primitive is not lax.dot_general_p:
        return equation.primitive.name in _FUNCTIONS
    pairs = zip(equation.invars, are_varying, strict=True)
    is_reread = any(size_of(atom) >= _LARGE_MATRIX for atom, varies in pairs if not varies)
    return is_reread or min(product_sizes(equation)[1:3]) > _TINY_SIDE


def _with_inner(equation: Equation) -> Iterator[Equation]:
    yield equation
    for body in jaxprs.inner_jaxprs(equation):
        yield from jaxprs.equations(body)


def _is_light(equation: Equation) -> bool:
    name = equation.primitive.name
    return name in ("jit", "dynamic_update_slice", "dy2st_gate") or (
        kernels.is_plain_arithmetic(equation) and name not in _FUNCTIONS
    )


def _survey(loop: Loop, plan: Plan) -> _Survey | None:
    """None if it would not fit in the cache, or if most of the work would stay in a loop."""
    survey = _Survey()
    survey.add_body(loop.body, plan)
    serial = [e for e in loop.body.eqns if plan.is_serial(e.outvars[0])]
    is_light = all(_is_light(inner) for equation in serial for inner in _with_inner(equation))
    fits = 0 < survey.largest * loop.length <= _MAX_ELEMENTS
    return survey if is_light and fits and survey.suits_arrays else None


def _plan_to_run(loop: Loop, integers: Integers) -> tuple[Loop, Plan] | None:
    """One kernel is as fast for plain arithmetic, if that gathers or is partly serial."""
    flat = replace(loop, body=select_all_arms(loop.body))
    if not (plan := plan_of(flat, integers)) or not (survey := _survey(flat, plan)):
        return None
    is_plain = not survey.gathers and not (plan.serial and kernels.fits_a_kernel(loop.body))
    return (flat, plan) if survey.gains or is_plain else None


def _plan_to_transform(loop: Loop, integers: Integers) -> tuple[Loop, Plan] | None:
    """Its branches stay, as an arm that is not taken could put NaN into a gradient."""
    if not (plan := plan_of(loop, integers)) or not (survey := _survey(loop, plan)):
        return None
    return (loop, plan) if survey.multiplies else None


def _is_regular(equation: Equation) -> bool:
    """It has fixed shapes on no mesh, and ends in a known time even on a path not taken."""
    types = jaxprs.types_of([*equation.invars, *equation.outvars])
    is_fixed = all(type(n) is int for t in types for n in t.shape)
    is_fixed &= all(t.sharding.mesh.empty for t in types)
    length = equation.params["length"] if equation.primitive is loop_p else 0
    is_bounded = type(length) is int and equation.primitive.name != "while"
    return bool(equation.outvars) and is_fixed and is_bounded


def _is_candidate(loop: Loop) -> bool:
    is_long = type(loop.length) is int and loop.length >= _FEWEST_TRIPS
    is_whole = value_of(loop.enters) is True and not loop.may_stop and not loop.body.effects
    return is_long and is_whole and all(map(_is_regular, jaxprs.equations(loop.body)))


def _rule(
    choose: _Choice, integers: Integers, builder: Builder, equation: Equation
) -> Sequence[Atom] | None:
    integers.learn(equation)
    if equation.primitive is not loop_p:
        return None
    old = Loop.of(equation.invars, equation.params)
    loop = replace(old, body=_vectorized(choose, integers.in_body(old), old.body))
    if _is_candidate(loop) and (chosen := choose(loop, integers)):
        return in_lockstep(builder, chosen[0].equation(equation, equation.outvars), chosen[1])
    if loop.body is old.body:
        return None
    builder.add(loop.equation(equation, equation.outvars))
    return list(equation.outvars)


def _vectorized(choose: _Choice, integers: Integers, jaxpr: Jaxpr) -> Jaxpr:
    if not any(equation.primitive is loop_p for equation in jaxpr.eqns):
        return jaxpr
    changed = rewrite(jaxpr, functools.partial(_rule, choose, integers))
    return jaxpr if changed is jaxpr else jaxprs.without_dead_code(changed)


def vectorize_trips(jaxpr: Jaxpr) -> Jaxpr:
    return _vectorized(_plan_to_run, Integers(), jaxpr)


def batch_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same for a graph that may be differentiated, where only products gain enough."""
    return _vectorized(_plan_to_transform, Integers(), jaxpr)
