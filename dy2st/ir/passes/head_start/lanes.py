"""The code of a head start. Each run of the inner loop is a *lane*.

The outer loop carries how many steps its lanes have made, and for each of them whether it began,
whether it goes on, its carries, and the operands that were guessed for it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import cast_to, has_kind, select, spec, zeros
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.passes.head_start.costs import FEWEST_LANES, LANES
from dy2st.ir.passes.head_start.planning import Plan
from dy2st.ir.primitives.loop import Loop

_MOST_STEPS, _PATIENCE = 2**14, 32
"""Python might never begin some of these runs, and they might never end."""
_FLAG = spec((), np.dtype(bool))


def types_of(plan: Plan) -> list[ArrayType]:
    """Those of what the outer loop carries."""
    guesses = plan.start.outvars[len(plan.inner.operands) :]
    each = [_FLAG, _FLAG, *jaxprs.types_of([*plan.inner.carry_inputs, *guesses])]
    return [plan.inner.index.aval, *(core.unmapped_aval(LANES, 0, t) for t in each)]


def own_lane(plan: Plan, count: Any, *values: Any) -> list[Any]:
    """Starts each outer trip. Gives the lanes, new ones if they are due, and this trip's part."""
    size, split = len(plan.outer.body.invars), len(plan.outer.constants)
    inputs, state, index = values[:size], values[size:], values[split]
    # A loop that may stop makes a few trips first, or it might spend most of its time in vain.
    shifted = lax.add(index, lax.full_like(index, LANES // 2)) if plan.outer.may_stop else index
    place = lax.bitwise_and(shifted, lax.full_like(index, LANES - 1))

    def renew(zero: Any, *_: Any) -> list[Any]:
        # Without this loop's own index in it, XLA would move all that is here out of the loop.
        return [np.False_, *_begin(plan, count, lax.add(index, zero), inputs)]

    is_due = lax.eq(place, lax.full_like(index, 0))
    made, *lanes = _loop(renew, is_due, lax.full_like(index, 1), plan.outer.index.aval, state)
    own = (
        lax.dynamic_index_in_dim(x, place, 0, False, allow_negative_indices=False) for x in lanes
    )
    return [made, *lanes, made, *own]


def _begin(plan: Plan, count: Any, first: Any, inputs: Sequence[Any]) -> list[Any]:
    """The lanes of the outer trips from `first` on."""
    split, size = len(plan.outer.constants), len(plan.inner.operands)
    places = lax.iota(first.dtype, LANES)

    def start_of(place: Any) -> list[Any]:
        index = cast_to(lax.add(first, place), plan.outer.index.aval)
        return widths.run(plan.start, *inputs[:split], index, *inputs[split + 1 :])

    vary = replace(plan.vary, enters=True, carries=[True] * len(plan.vary.carries))
    axes = [0 if varies else None for varies in vary.operands] + [0] * len(plan.guessed)
    values = jax.vmap(start_of, out_axes=axes)(places)
    loop = Loop.of(values[:size], plan.inner.params)
    began = lax.bitwise_and(loop.enters, lax.lt(places, lax.sub(count, first)))
    made, *ends = _step_together(replace(loop, enters=began), vary.constants, plan.outer.may_stop)
    return [made, began, *ends, *values[size:]]


def _step_together(loop: Loop, constants_vary: Sequence[bool], may_stop: bool) -> list[Any]:
    """Step while enough lanes go on. Gives the number of steps, which go on, and the carries.

    If the outer loop `may_stop`, only the first lane is sure to be needed. Once that has ended,
    the others go on only while some of them keep ending.
    """
    vary = [*constants_vary, False, False, False, *(True for _ in loop.carries)]
    run = functools.partial(widths.run, loop.body)
    step = jax.vmap(run, tuple(0 if varies else None for varies in vary))
    first = zeros(loop.index.aval)
    number = functools.partial(lax.full_like, first)

    def below_count(going: Any, index: Any) -> Any:
        return going if loop.count is None else lax.bitwise_and(going, lax.lt(index, loop.count))

    def trip(index: Any, _: Any, limit: Any, before: Any, going: Any, *old: Any) -> list[Any]:
        again, *new = step(*loop.constants, index, np.True_, np.True_, *old)
        masks = [lax.broadcast_in_dim(going, x.shape, [0]) for x in old]
        made = lax.add(index, number(1))
        going = below_count(lax.bitwise_and(going, again), made)
        left = _count(going)
        if may_stop:
            is_useful = lax.bitwise_or(lax.index_in_dim(going, 0, 0, False), lax.lt(left, before))
            further = lax.min(lax.add(lax.add(made, made), number(_PATIENCE)), number(_MOST_STEPS))
            limit = select(is_useful, further, limit)
        goes_on = lax.bitwise_and(_are_enough(left), lax.lt(made, limit))
        return [goes_on, made, limit, left, going, *map(select, masks, new, old)]

    going = below_count(loop.enters, first)
    limit, left = number(_PATIENCE if may_stop else _MOST_STEPS), _count(going)
    start = [first, limit, left, going, *loop.carries]
    # With no count, Ctrl-C stops it, and so all later ones, at once.
    made, _, _, *ends = _loop(trip, _are_enough(left), None, loop.index.aval, start)
    return [made, *ends]


def _count(going: Any) -> Any:
    return lax.reduce_sum(going.astype(np.int32), [0])


def _are_enough(left: Any) -> Any:
    return lax.ge(left, np.int32(FEWEST_LANES))


def resume(plan: Plan, *values: Any) -> list[Any]:
    """Stands for the inner loop, after whose operands comes this trip's lane.

    If that did not begin just as the loop now would, the loop runs from its start.
    """
    equation, _ = plan.path[-1]
    size, split = len(equation.invars), len(equation.outvars)
    loop, (made, began, going, *rest) = Loop.of(values[:size], equation.params), values[size:]
    tests = [began, *map(_is_same, rest[split:], [values[place] for place in plan.guessed])]
    if_right = functools.partial(select, functools.reduce(lax.bitwise_and, tests, loop.enters))
    index_type = loop.index.aval
    made = if_right(made, zeros(index_type))

    def trip(index: Any, *old: Any) -> list[Any]:
        index = cast_to(lax.add(index, made), index_type)
        return widths.run(loop.body, *loop.constants, index, np.True_, np.True_, *old)

    left = None if loop.count is None else lax.sub(loop.count, made)
    carries = map(cast_to, map(if_right, rest[:split], loop.carries), loop.result_types)
    return _loop(trip, if_right(going, loop.enters), left, index_type, [*carries])


def _is_same(this: Any, that: Any) -> Any:
    """To the bit, so that the signs of zeros count."""
    if has_kind(this, "c"):
        return _is_same(this.real, that.real) & _is_same(this.imag, that.imag)
    if jnp.issubdtype(this.dtype, jnp.floating):
        bits = np.dtype(f"u{this.dtype.itemsize}")
        this, that = lax.bitcast_convert_type(this, bits), lax.bitcast_convert_type(that, bits)
    are_equal = this == that
    return lax.reduce_and(are_equal, range(are_equal.ndim)) if are_equal.ndim else are_equal


def _loop(
    trip: Callable[..., Sequence[Any]],
    enters: Any,
    count: Any,
    index_type: ArrayType,
    carries: Sequence[Any],
) -> list[Any]:
    """Bind a loop node. `trip` takes the index and the carries, and first says whether to go on."""
    types = [*map(jax.typeof, carries)]

    def body(index: Any, _: Any, __: Any, *old: Any) -> list[Any]:
        again, *new = trip(index, *old)
        return [again, *map(cast_to, new, types)]

    jaxpr, constants = jaxprs.record(body, [index_type, _FLAG, _FLAG, *types], own=True)
    return Loop(jaxpr, enters, count, constants, carries).bind()
