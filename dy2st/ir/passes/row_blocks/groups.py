"""Finding the operations that one pass over the rows of some large arrays can make."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes.row_blocks.axes import REDUCING, VIEWS, Axes, axes_of

LARGE = 2**19
"""Bytes."""
_MANY_ITEMS = 2**19


def bytes_of(atom: Atom) -> float:
    return size_of(atom) * int(atom.aval.dtype.itemsize)


@dataclass
class Group:
    """Equations that go through `count` rows together."""

    count: int
    members: list[tuple[Equation, Axes]]
    views: set[Atom]
    """The arrays that it starts from and its views of them, which cost nothing to make again."""

    def results(self) -> set[Atom]:
        return {equation.outvars[0] for equation, _ in self.members} - self.views


def find_group(jaxpr: Jaxpr, arrays: Collection[Atom]) -> Group | None:
    """One that has a reduction or a product, which XLA would give a whole copy of its operand."""
    for count in dict.fromkeys(array.aval.shape[0] for array in arrays):
        group = _candidates(jaxpr, [a for a in arrays if a.aval.shape[0] == count], count)
        group.members = _useful(group)
        if group.members:
            return group
    return None


def _candidates(jaxpr: Jaxpr, arrays: list[Atom], count: int) -> Group:
    group, along = Group(count, [], set(arrays)), dict.fromkeys(arrays, 0)
    late, unstored = set[Atom](), set[Atom]()

    def fits(operand: Atom, axis: int | None) -> bool:
        if not jaxprs.variables([operand]):
            return True
        if operand in along:
            return along[operand] == axis
        return operand not in late and operand not in unstored

    def waits_for_the_loop(var: Atom) -> bool:
        return var in late or (var in along and var not in group.views)

    for equation in jaxpr.eqns:
        read = jaxprs.variables(equation.invars)
        main = max((var for var in read if var in along), key=size_of, default=None)
        axes = main and axes_of(equation, equation.invars.index(main), along[main])
        if axes and all(map(fits, equation.invars, axes.operands)) and _is_compact(equation, axes):
            [result] = equation.outvars
            group.members.append((equation, axes))
            if isinstance(axes.result, str):
                late.add(result)
                continue
            along[result] = axes.result
            if equation.primitive.name in VIEWS and main in group.views:
                group.views.add(result)
        elif equation.effects or any(map(waits_for_the_loop, read)):
            late.update(equation.outvars)
        elif not _is_spread(equation):
            # XLA might have fused it into its reader, but would store it for a loop.
            large = (var for var in equation.outvars if size_of(var) >= _MANY_ITEMS)
            unstored.update(var for var in large if var not in along)
    return group


def _is_spread(equation: Equation) -> bool:
    is_broadcast = equation.primitive is lax.broadcast_in_dim_p
    return is_broadcast and size_of(equation.invars[0]) < _MANY_ITEMS


def _is_compact(equation: Equation, axes: Axes) -> bool:
    """Each block goes through the whole of a total."""
    return not isinstance(axes.result, str) or bytes_of(equation.outvars[0]) <= LARGE


def _useful(group: Group) -> list[tuple[Equation, Axes]]:
    """The reductions, what else reads the large values behind them, and all that those need."""
    equations = [equation for equation, _ in group.members]
    reducing = (e for e in equations if e.primitive.name in REDUCING)
    needed = _with_sources(
        equations, (e for e in reducing if max(map(bytes_of, e.invars)) >= LARGE)
    )
    ends = []
    for equation in equations:
        operands = jaxprs.variables(equation.invars)
        read = (var for var in operands if var in needed and var not in group.views)
        if equation.outvars[0] in needed or any(bytes_of(var) >= LARGE for var in read):
            needed.add(equation.outvars[0])
            ends.append(equation)
    needed = _with_sources(equations, ends)
    return [member for member in group.members if member[0].outvars[0] in needed]


def _with_sources(equations: list[Equation], ends: Iterable[Equation]) -> set[Atom]:
    """The results of `ends`, and of the `equations` that lead to them."""
    wanted, found = {end.outvars[0] for end in ends}, set[Atom]()
    for equation in reversed(equations):
        if equation.outvars[0] in wanted:
            found.add(equation.outvars[0])
            wanted.update(jaxprs.variables(equation.invars))
    return found
