"""Doing work in proportion to a slice's length, where that may be a small part of its room.

    values[starts[row] : starts[row + 1]] @ ...

Both ends of such a slice vary, so its room is the whole array. The operations on it are padded once
more for each of a few small rooms, and a `switch` takes the smallest that holds it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.passes.padding.step import shape_of
from dy2st.ir.primitives import bounded
from dy2st.ir.sizes.size import Size, is_bounded, room

ROOMS = (32, 512)
LEAST_SAVING = 16
_CALLS = ("jit", "dy2st_at_width", "scatter")
_TIED_TO_A_ROOM = (bounded.resize_p, bounded.take_selected_p, bounded.put_selected_p)


class Tiers(NamedTuple):
    """A graph's equations in three runs. Only `group` has bounded arrays, and none leaves it."""

    before: list[Equation]
    group: list[Equation]
    after: list[Equation]
    results: list[Atom]
    """What the rest needs of the group."""
    sizes: list[Size]
    rooms: list[int]


def _atoms(equations: Sequence[Equation]) -> list[Atom]:
    return [atom for equation in equations for atom in (*equation.invars, *equation.outvars)]


def _with_inner(equations: Sequence[Equation]) -> list[Equation]:
    inner = (jaxpr for equation in equations for jaxpr in jaxprs.inner_jaxprs(equation))
    return [*equations, *(equation for jaxpr in inner for equation in jaxprs.equations(jaxpr))]


def _has_bounded(atoms: Sequence[Atom]) -> bool:
    return any(is_bounded(shape_of(atom)) for atom in atoms)


def _may_move(equation: Equation) -> bool:
    """A loop must stay behind the tests for exceptions, and a derivative rule is padded later."""
    has_graph = any(jaxprs.inner_jaxprs(equation))
    is_plain = not has_graph or equation.primitive.name.startswith(_CALLS)
    return is_plain and not equation.effects and equation.primitive not in _TIED_TO_A_ROOM


def _sorted_out(span: list[Equation]) -> tuple[list[Equation], list[Equation], list[Equation]]:
    """Those that need no bounded array, those between two, and those that only follow."""
    made, needed, following = set[Atom](), set[Atom](), list[Equation]()
    before, group, after = list[Equation](), list[Equation](), list[Equation]()
    for equation in span:
        if _has_bounded(_atoms([equation])) or made.intersection(jaxprs.variables(equation.invars)):
            made.update(equation.outvars)
            following.append(equation)
        else:
            before.append(equation)
    for equation in reversed(following):
        if _has_bounded(_atoms([equation])) or needed.intersection(equation.outvars):
            needed.update(jaxprs.variables(equation.invars))
            group.insert(0, equation)
        else:
            after.insert(0, equation)
    return before, group, after


def _tends_to_be_short(size: Size) -> bool:
    """That of `x[:i]` or of `x[mask]` tends to fill much of its room."""
    unknowns = size.polynomial.unknowns
    return len(unknowns) > 1 or any(unknown.is_gap for unknown in unknowns)


def _rooms_for(sizes: Sequence[Size]) -> list[int]:
    if not sizes or any(type(room(size)) is not int for size in sizes):
        return []
    return [
        small
        for small in ROOMS
        if small * LEAST_SAVING <= max(map(room, sizes))
        if all(_tends_to_be_short(size) for size in sizes if room(size) > small)
    ]


def tiers_of(equations: list[Equation], inputs: list[Atom], outputs: list[Atom]) -> Tiers | None:
    places = [at for at, equation in enumerate(equations) if _has_bounded(_atoms([equation]))]
    if not places or _has_bounded([*inputs, *outputs]):
        return None
    span = equations[places[0] : places[-1] + 1]
    shapes = map(shape_of, _atoms(_with_inner(span)))
    sizes = [*dict.fromkeys(dim for shape in shapes for dim in shape if type(dim) is Size)]
    if not (rooms := _rooms_for(sizes)) or not all(map(_may_move, _with_inner(span))):
        return None
    before, group, after = _sorted_out(span)
    # All sizes must be known before the group, and a mark says nothing from inside a branch.
    is_late = any(e.primitive is bounded.define_p for e in _with_inner([*group, *after]))
    if is_late or any(equation.primitive.name == "name" for equation in group):
        return None
    before, after = [*equations[: places[0]], *before], [*after, *equations[places[-1] + 1 :]]
    needed = set(jaxprs.variables([*_atoms(after), *outputs]))
    results = [var for equation in group for var in equation.outvars if var in needed]
    return Tiers(before, group, after, results, sizes, rooms)
