"""Computing each small value once, and dropping the operations that change nothing.

XLA would do both, but only after JAX has lowered all of them. The later passes also need to see
that two indices are one.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.integers import is_integer
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.rewriting import Builder, rewrite, value_of

_SHARED = frozenset(
    """add and broadcast_in_dim clamp convert_element_type cos dynamic_slice eq ge gt iota le lt max
    min mul ne neg not or pad reduce_or reshape select_n sin slice squeeze sub xor""".split()
)
_COPYING = frozenset(
    """broadcast_in_dim convert_element_type dynamic_slice reduce_or reshape slice squeeze
    stop_gradient""".split()
)


def _key(atom: Atom) -> Hashable:
    """An array that is a literal equals no other."""
    if isinstance(atom, core.Var) or atom.aval.shape or not isinstance(atom.aval.dtype, np.dtype):
        return atom if isinstance(atom, core.Var) else object()
    return atom.aval, np.asarray(atom.val).tobytes()


def _keeps_the_items(equation: Equation) -> bool:
    """Whether its result has its first operand's items, in their order."""
    name, params = equation.primitive.name, equation.params
    order = params.get("dimensions" if name == "reshape" else "broadcast_dimensions") or ()
    if name not in _COPYING or params.get("sharding") or [*order] != sorted(order):
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    is_widened = before.dtype == np.int32 and after.dtype == np.int64
    return bool(before.size == after.size and (before.dtype == after.dtype or is_widened))


def _held(builder: Builder, equation: Equation) -> Atom | None:
    """What the window of a slice or an update holds, if the last update has just put it there."""
    maker, rank = builder.maker(equation.invars[0]), equation.invars[0].aval.ndim
    if not rank or not maker or maker.primitive.name != "dynamic_update_slice":
        return None
    window = equation.outvars[0] if len(equation.invars) == 1 + rank else equation.invars[1]
    is_there = [*map(_key, maker.invars[2:])] == [*map(_key, equation.invars[-rank:])]
    return maker.invars[1] if is_there and maker.invars[1].aval == window.aval else None


def _same_as(builder: Builder, equation: Equation) -> Atom | None:
    """An earlier value that its result equals."""
    name, operands = equation.primitive.name, equation.invars
    if name == "select_n":
        is_same = all(case is operands[1] for case in operands[2:])
        return operands[1] if is_same and operands[1].aval == equation.outvars[0].aval else None
    if name == "optimization_barrier":  # One on a size is there for a saved model.
        return operands[0] if len(operands) == 1 and is_integer(operands[0]) else None
    if name in ("add", "sub") and is_integer(operands[0]) and value_of(operands[1]) == 0:
        return operands[0] if operands[0].aval == equation.outvars[0].aval else None
    if name in ("dynamic_slice", "dynamic_update_slice") and (part := _held(builder, equation)):
        if name == "dynamic_update_slice":
            return operands[0] if part is operands[1] else None
        return part
    is_cast = name == "convert_element_type" and not equation.params.get("sharding")
    if not is_cast and not _keeps_the_items(equation):
        return None
    atom = operands[0]
    while atom.aval != equation.outvars[0].aval:
        if not (maker := builder.maker(atom)) or not _keeps_the_items(maker):
            return None
        atom = maker.invars[0]
    return atom


class _Sharer:
    """The rule for one jaxpr."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Sequence[Atom]] = {}

    def __call__(self, builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        if (same := _same_as(builder, equation)) is not None:
            return [same]
        if equation.primitive.name not in _SHARED:
            return None
        # The parameters of these are small, but some hold lists.
        key = equation.primitive, repr(equation.params), *map(_key, equation.invars)
        results = self.known.setdefault(key, equation.outvars)
        return None if results is equation.outvars else results


@jaxprs.once_per_jaxpr
def drop_repeats(jaxpr: Jaxpr) -> Jaxpr:
    """For a graph that is not differentiated, so that `stop_gradient` does nothing."""
    return rewrite(jaxpr, _Sharer(), drop_repeats)
