"""Finding the extremes that only shift a row before it is summed, as in a softmax.

    shifted = exp(x - x.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)

A NaN in the row spoils the sum, and so the whole row of the result, whatever the extreme was.
"""

from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr

_KEEPING_NANS = frozenset("abs add div exp log mul neg reduce_precision stop_gradient sub".split())
_BY_ITEM = _KEEPING_NANS | frozenset("eq is_finite max min ne select_n".split())


def is_only_a_shift(jaxpr: Jaxpr, place: int) -> bool:
    """For the reduction at this place among the equations."""
    extreme = jaxpr.eqns[place]
    [array], axes = extreme.invars, tuple(extreme.params["axes"])
    if not isinstance(array, core.Var):
        return False
    [shape] = (kind.shape for kind in jaxprs.types_of([array]))
    # Where `array` has a NaN, these have one at that item, and those all along its row.
    at_item, in_row = {array}, set[Atom]()
    unsure, nan_tests = {*extreme.outvars}, dict[Atom, Atom]()
    for equation in jaxpr.eqns[place + 1 :]:
        name, read = equation.primitive.name, jaxprs.variables(equation.invars)
        is_sum = name == "reduce_sum" and tuple(equation.params["axes"]) == axes
        is_sum = is_sum and equation.invars[0].aval.shape == shape
        is_spread = _keeps_rows(equation, shape, axes)
        if name == "ne" and equation.invars[0] is equation.invars[1] and read:
            nan_tests[equation.outvars[0]] = read[0]
        passed = read if name in _KEEPING_NANS or is_spread else []
        if name == "select_n" and len(read) == 3 and nan_tests.get(read[0]) is read[2]:
            passed = read[1:]
        if not in_row.isdisjoint(passed) or (is_sum and not at_item.isdisjoint(read)):
            in_row.update(equation.outvars)
            continue
        if name in _KEEPING_NANS and not at_item.isdisjoint(read):
            at_item.update(equation.outvars)
        if not unsure.isdisjoint(read):
            if not (name in _BY_ITEM or is_spread):
                return False
            unsure.update(equation.outvars)
    return unsure.isdisjoint(jaxprs.variables(jaxpr.outvars))


def _keeps_rows(equation: Equation, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Whether it spreads a value for each row along that row."""
    if equation.primitive.name != "broadcast_in_dim":
        return False
    kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
    dimensions, result = tuple(equation.params["broadcast_dimensions"]), equation.params["shape"]
    is_aligned = dimensions in (kept, tuple(range(len(shape))))
    return is_aligned and len(result) == len(shape) and all(result[n] == shape[n] for n in kept)
