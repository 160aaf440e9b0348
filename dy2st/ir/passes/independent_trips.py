"""A loop whose trips do not depend on one another, as operations on whole arrays.

    for i in range(n):                      out[:n] = vmap(f)(x[:n])
        out[i] = f(x[i])

Each carry must be one that trips only overwrite, only add to, or each update at a place of their
own. What is added is still added in order, so that it rounds as it did.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import cast, zeros
from dy2st.ir.integers import Integers, Sum
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes import kernels
from dy2st.ir.passes.selects import select_all_arms
from dy2st.ir.passes.small_algebra import product_sizes
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, rewrite, value_of

_FEWEST_TRIPS, _MAX_ELEMENTS = 8, 2**20
_LARGE_MATRIX, _TINY_SIDE = 2**14, 8
_FOLDS = frozenset(("add", "sub", "mul", "max", "min", "and", "or"))
_FUNCTIONS = frozenset("cos erf exp expm1 log log1p logistic pow sin tanh".split())
"""XLA computes several of these at once, but only along an array."""
_HEAVY = frozenset(("dot_general", "cumsum"))


class _Dependent(Exception):
    """A trip may need what an earlier one did."""


@dataclass
class _Sweep:
    """A slice or an update, of one item along `axis`, that moves on by `step` with each trip."""

    equation: Equation
    starts: list[Atom]
    axis: int
    step: int


@dataclass
class _Parts:
    """A loop's body, taken apart. The keys are the places of its carries."""

    loop: Loop
    reads: list[_Sweep] = field(default_factory=list)
    writes: dict[int, _Sweep] = field(default_factory=dict)
    folds: dict[int, tuple[Equation, int]] = field(default_factory=dict)
    """The operation, and which of its operands is the carry."""
    results: list[Atom] = field(default_factory=list)
    """What a trip gives for each carry, and then its rows."""


class _Analysis:
    """Takes a body apart, or raises `_Dependent`."""

    def __init__(self, loop: Loop, integers: Integers) -> None:
        self.loop, self.integers, self.parts = loop, integers, _Parts(loop)
        self.users: dict[Atom, list[Equation]] = defaultdict(list)
        self.varying = {*loop.carry_inputs, loop.index}
        for equation in loop.body.eqns:
            integers.learn(equation)
            read = jaxprs.variables(equation.invars)
            for var in read:
                self.users[var].append(equation)
            if not self.varying.isdisjoint(read):
                self.varying.update(equation.outvars)
        self.makers = {var: e for e in loop.body.eqns for var in e.outvars}
        self.outputs = [atom for atom in loop.body.outvars if isinstance(atom, core.Var)]

    def run(self) -> _Parts:
        loop, parts = self.loop, self.parts
        for place, pair in enumerate(zip(loop.carry_inputs, loop.carry_outputs, strict=True)):
            parts.results.append(self._carry(place, *pair))
        parts.results += loop.rows
        sources = {*loop.constant_inputs, *(loop.carry_inputs[place] for place in parts.writes)}
        for equation in loop.body.eqns:
            if equation.primitive is lax.dynamic_slice_p:
                is_outside = not sources.isdisjoint(jaxprs.variables(equation.invars[:1]))
                if is_outside and (sweep := self._sweep(equation, equation.outvars[0], 1)):
                    parts.reads.append(sweep)
        return parts

    def _carry(self, place: int, before: Atom, after: Atom) -> Atom:
        if before is after and self.outputs.count(before) == 1 and not self.users[before]:
            return after
        if before in self.outputs:
            raise _Dependent
        if not (users := self.users[before]):
            return after
        maker = self.makers.get(after) if isinstance(after, core.Var) else None
        is_last = maker in users and not self.users[after] and self.outputs.count(after) == 1
        if not is_last or maker is None or sum(x is before for x in maker.invars) != 1:
            raise _Dependent
        if maker.primitive.name in _FOLDS and len(users) == 1:
            side = int(maker.invars[1] is before)
            self.parts.folds[place] = maker, side
            return maker.invars[1 - side]
        is_update = maker.primitive is lax.dynamic_update_slice_p and maker.invars[0] is before
        sweep = self._sweep(maker, maker.invars[1], 2) if is_update else None
        if not sweep or abs(sweep.step) != 1:
            raise _Dependent
        if not all(user is maker or self._misses_others(user, sweep) for user in users):
            raise _Dependent
        self.parts.writes[place] = sweep
        return maker.invars[1]

    def _sweep(self, equation: Equation, window: Atom, first: int) -> _Sweep | None:
        starts = equation.invars[first:]
        moving = [i for i, x in enumerate(starts) if isinstance(x, core.Var) and x in self.varying]
        if len(moving) != 1 or window.aval.shape[axis := moving[0]] != 1:
            return None
        start, [index] = self.integers.of(starts[axis]), self.integers.of(self.loop.index).terms
        is_steady = all(u is index or u.depth < index.depth for u in start.terms)
        if (
            not is_steady
            or index not in start.terms
            or not self._is_inside(equation, window, first)
        ):
            return None
        return _Sweep(equation, starts, axis, start.terms[index])

    def _is_inside(self, equation: Equation, window: Atom, first: int) -> bool:
        """XLA moves a window that would stick out, so only then do its starts say where it is."""
        sizes = zip(equation.invars[0].aval.shape, window.aval.shape, strict=True)
        starts = map(self.integers.of, equation.invars[first:])
        return all(
            0 <= start.low and start.high <= whole - part
            for start, (whole, part) in zip(starts, sizes, strict=True)
        )

    def _misses_others(self, read: Equation, write: _Sweep) -> bool:
        """Whether it reads only its own trip's place, or a part that no trip writes."""
        if read.primitive is not lax.dynamic_slice_p or not self._is_inside(
            read, read.outvars[0], 1
        ):
            return False
        sizes = zip(read.outvars[0].aval.shape, write.equation.invars[1].aval.shape, strict=True)
        for axis, (size, written) in enumerate(sizes):
            gap = self.integers.of(read.invars[1 + axis]) - self.integers.of(write.starts[axis])
            if axis == write.axis and gap == Sum(0) and size == 1:
                return True
            if axis != write.axis and (gap.low >= written or gap.high <= -size):
                return True
        return False


def _computing(loop: Loop, outputs: Sequence[Atom], reads: Sequence[_Sweep] = ()) -> Jaxpr:
    """The part of the body that gives `outputs`. What `reads` give are further inputs."""
    skipped = [read.equation for read in reads]
    inputs = [*loop.body.invars, *(equation.outvars[0] for equation in skipped)]
    body = [equation for equation in loop.body.eqns if equation not in skipped]
    return jaxprs.without_dead_code(jaxprs.build(inputs, outputs, body, loop.body))


def _span(sweep: _Sweep, starts: list[Any], length: int) -> tuple[list[Any], int]:
    """Where the windows of all trips start together, and how far they reach along the axis."""
    reach, first = abs(sweep.step) * (length - 1), starts[sweep.axis]
    lowest = first if sweep.step > 0 else lax.sub(first, lax.full_like(first, reach))
    return [*starts[: sweep.axis], lowest, *starts[sweep.axis + 1 :]], reach + 1


def _read_all(sweep: _Sweep, array: Any, starts: list[Any], length: int) -> Any:
    sizes, axis = list(sweep.equation.outvars[0].aval.shape), sweep.axis
    starts, sizes[axis] = _span(sweep, starts, length)
    span = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
    span = span if sweep.step > 0 else lax.rev(span, [axis])
    items = lax.slice_in_dim(span, 0, None, abs(sweep.step), axis)
    return lax.expand_dims(jnp.moveaxis(items, axis, 0), [axis + 1])


def _write_all(sweep: _Sweep, array: Any, starts: list[Any], items: Any) -> Any:
    span = jnp.moveaxis(lax.squeeze(items, [sweep.axis + 1]), 0, sweep.axis)
    span = span if sweep.step > 0 else lax.rev(span, [sweep.axis])
    starts, _ = _span(sweep, starts, len(items))
    return lax.dynamic_update_slice(array, span, starts, allow_negative_indices=False)


def _fold(equation: Equation, side: int, start: Any, terms: Any) -> Any:
    def add(total: Any, term: Any) -> tuple[Any, None]:
        result = equation.primitive.bind(*[total, term][:: 1 - 2 * side], **equation.params)
        return cast(result, total.dtype, jax.typeof(total).weak_type), None

    return lax.scan(add, start, terms)[0]


def _all_at_once(parts: _Parts, params: dict[str, Any], *operands: Any) -> list[Any]:
    loop, given, length = parts.loop, Loop.of(operands, params), parts.loop.length
    index = loop.index.aval

    def inputs(number: Any) -> list[Any]:
        return [*given.constants, number, True, True, *given.carries]

    first = inputs(zeros(index))
    values = dict(zip(loop.body.invars, first, strict=True))

    def starts(sweep: _Sweep) -> list[Any]:
        return widths.run(_computing(loop, sweep.starts), *first)

    items = [_read_all(r, values[r.equation.invars[0]], starts(r), length) for r in parts.reads]
    trip = _computing(loop, parts.results, parts.reads)
    numbers = cast(lax.iota(index.dtype, length), index.dtype, index.weak_type)
    results = jax.vmap(lambda number, *read: widths.run(trip, *inputs(number), *read))(
        numbers, *items
    )
    for place, start in enumerate(given.carries):
        if sweep := parts.writes.get(place):
            results[place] = _write_all(sweep, start, starts(sweep), results[place])
        elif place in parts.folds:
            results[place] = _fold(*parts.folds[place], start, results[place])
        else:
            results[place] = results[place][-1]
    return list(results)


def _is_worthwhile(parts: _Parts, fits_a_kernel: bool) -> bool:
    """It must fit in the cache, and gather nothing from scattered places.

    If the loop could be one kernel, that is as fast or faster for plain arithmetic.
    """
    trip = _computing(parts.loop, parts.results, parts.reads)
    varying = {parts.loop.index, *(read.equation.outvars[0] for read in parts.reads)}
    largest, gains = 0, not fits_a_kernel
    for equation in trip.eqns:
        if not varying.isdisjoint(jaxprs.variables(equation.invars)):
            varying.update(equation.outvars)
            if not _suits_arrays(equation, varying):
                return False
            largest = max(largest, *(math.prod(var.aval.shape) for var in equation.outvars))
            gains = gains or _gains_from_batching(equation, varying)
    return gains and largest * parts.loop.length <= _MAX_ELEMENTS


def _gains_from_batching(equation: Equation, varying: set[Atom]) -> bool:
    """A library call for each trip, or a large matrix that each trip would read again."""
    if equation.primitive.name in _FUNCTIONS:
        return True
    if equation.primitive.name in ("jit", "custom_jvp_call"):
        [body] = jaxprs.inner_jaxprs(equation)
        pairs = zip(body.invars, equation.invars, strict=True)
        fixed = {var for var, atom in pairs if varying.isdisjoint(jaxprs.variables([atom]))}
        return any(
            _gains_from_batching(e, {*jaxprs.variables(e.invars)} - fixed) for e in body.eqns
        )
    if equation.primitive is not lax.dot_general_p:
        return False
    shared = [var for var in jaxprs.variables(equation.invars) if var not in varying]
    is_reread = any(math.prod(var.aval.shape) >= _LARGE_MATRIX for var in shared)
    return is_reread or min(product_sizes(equation)[1:3]) > _TINY_SIDE


def _suits_arrays(equation: Equation, varying: set[Atom]) -> bool:
    name = equation.primitive.name
    if name in ("dynamic_slice", "dynamic_update_slice", "gather"):
        starts = equation.invars[1 + (name == "dynamic_update_slice") :]
        return varying.isdisjoint(jaxprs.variables(starts))
    if name in ("jit", "custom_jvp_call", "cond"):
        inner = [e for jaxpr in jaxprs.inner_jaxprs(equation) for e in jaxpr.eqns]
        return all(_suits_arrays(e, {*jaxprs.variables(e.invars)}) for e in inner)
    return name in _HEAVY or kernels.is_plain_arithmetic(equation)


def _is_candidate(loop: Loop) -> bool:
    atoms = (atom for e in jaxprs.equations(loop.body) for atom in (*e.invars, *e.outvars))
    is_long = type(loop.length) is int and loop.length >= _FEWEST_TRIPS
    is_whole = value_of(loop.enters) is True and not loop.may_stop and not loop.body.effects
    return is_long and is_whole and all(type(n) is int for x in atoms for n in x.aval.shape)


def _rule(integers: Integers, builder: Builder, equation: Equation) -> Sequence[Atom] | None:
    integers.learn(equation)
    if equation.primitive is not loop_p:
        return None
    old = Loop.of(equation.invars, equation.params)
    body = rewrite(old.body, functools.partial(_rule, integers.in_body(old)))
    loop = replace(old, body=body)
    if _is_candidate(loop):
        flat = replace(loop, body=select_all_arms(body))
        try:
            parts = _Analysis(flat, integers.in_body(flat)).run()
        except _Dependent:
            parts = None
        if parts and _is_worthwhile(parts, kernels.fits_a_kernel(body)):
            return builder.replace(equation, functools.partial(_all_at_once, parts, flat.params))
    if body is old.body:
        return None
    builder.add(loop.equation(equation, equation.outvars))
    return list(equation.outvars)


def vectorize_independent_trips(jaxpr: Jaxpr) -> Jaxpr:
    has_loop = any(equation.primitive is loop_p for equation in jaxpr.eqns)
    return rewrite(jaxpr, functools.partial(_rule, Integers())) if has_loop else jaxpr
