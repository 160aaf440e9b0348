"""One place along some axes of an array, computed without the array.

    stack([a, b, c], 1)[:, 2] * w        c * w

XLA builds what is concatenated, in full, even if only slices of it are used.
"""

from typing import Any

from jax import lax
from jax.extend import core

from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.rewriting import Builder

_ELEMENTWISE = frozenset(
    """abs add and convert_element_type dy2st_settled eq ge gt integer_pow le lt max min mul ne neg
    not or select_n square sub""".split()
)
_MOVES = frozenset(("broadcast_in_dim", "slice", "transpose"))
_DEEPEST = 12

Places = dict[int, int]
"""An index for each of some axes. The part that it picks keeps them, with a size of 1."""


class Terms:
    """Adds the equations for parts of the values that `builder` has made, each once."""

    def __init__(self, builder: Builder, like: Equation) -> None:
        self.builder, self.like = builder, like
        self.made: dict[Any, Atom] = {}
        self.joined: dict[Atom, bool] = {}

    def at(self, atom: Atom, places: Places) -> Atom:
        shape = atom.aval.shape
        places = {axis: i for axis, i in places.items() if shape and shape[axis] > 1}
        if not places:
            return atom
        key = id(atom), *sorted(places.items())
        if key not in self.made:
            self.made[key] = self._make(atom, places)
        return self.made[key]

    def _is_joined(self, atom: Atom, depth: int = _DEEPEST) -> bool:
        """Whether cheap operations make it from a concatenation."""
        if not depth or not (maker := self.builder.maker(atom)):
            return False
        if atom not in self.joined:
            name = maker.primitive.name
            self.joined[atom] = name == "concatenate" or (
                name in _ELEMENTWISE | _MOVES
                and any(self._is_joined(x, depth - 1) for x in maker.invars)
            )
        return self.joined[atom]

    def _make(self, atom: Atom, places: Places) -> Atom:
        shape = tuple(1 if axis in places else n for axis, n in enumerate(atom.aval.shape))
        result, maker = core.Var(atom.aval.update(shape=shape)), self.builder.maker(atom)
        name = maker.primitive.name if maker and self._is_joined(atom) else None
        if maker and name == "concatenate" and (axis := maker.params["dimension"]) in places:
            index = places[axis]
            for piece in maker.invars:
                if index < piece.aval.shape[axis] and piece.aval.weak_type == atom.aval.weak_type:
                    return self.at(piece, places | {axis: index})
                if (index := index - piece.aval.shape[axis]) < 0:
                    break
        elif maker and name in _ELEMENTWISE:
            self.builder.add(maker.replace([self.at(x, places) for x in maker.invars], [result]))
            return result
        elif maker and name in _MOVES:
            inner, params = _before_move(maker, places, shape)
            operand = self.at(maker.invars[0], inner)
            self.builder.add(maker.replace([operand], [result], params=maker.params | params))
            return result
        starts = tuple(places.get(axis, 0) for axis in range(len(shape)))
        limits = tuple(start + size for start, size in zip(starts, shape, strict=True))
        params = {"start_indices": starts, "limit_indices": limits, "strides": None}
        self.builder.add(self.like.replace([atom], [result], lax.slice_p, params))
        return result


def _before_move(
    move: Equation, places: Places, shape: tuple[int, ...]
) -> tuple[Places, dict[str, Any]]:
    """The same places in its operand, and the parameters with which it moves that part."""
    params = move.params
    if move.primitive is lax.transpose_p:
        return {params["permutation"][axis]: i for axis, i in places.items()}, {}
    if move.primitive is lax.broadcast_in_dim_p:
        targets = enumerate(params["broadcast_dimensions"])
        return {axis: places[to] for axis, to in targets if to in places}, {"shape": shape}
    starts, limits = [*params["start_indices"]], [*params["limit_indices"]]
    strides = params["strides"] or [1] * len(shape)
    inner = {axis: starts[axis] + i * strides[axis] for axis, i in places.items()}
    for axis in places:
        starts[axis], limits[axis] = 0, 1
    return inner, {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
