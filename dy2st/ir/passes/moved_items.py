"""Finishing an update that moves an array's own items, before it is written into that array.

    x = flat.reshape(rows, 3)
    x = x.at[0].set(x[0][::-1])

With a reshape before or after, XLA on the CPU overlooks that both are one array, and in one pass
reads items that it has already overwritten (openxla/xla#49176). Such an update gets a fence.
"""

import functools
import itertools
import operator
from collections import defaultdict

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes.in_place import fenced
from dy2st.ir.primitives.fence import fence_p
from dy2st.ir.primitives.loop import loop_p
from dy2st.ir.rewriting import Builder, Pass, rewrite, value_of

_RENAMING = frozenset(
    """broadcast_in_dim convert_element_type copy dy2st_gate dynamic_slice name reshape slice
    squeeze stop_gradient transpose""".split()
)
"""Where they keep the number of items, XLA may give their result its operand's memory."""
_CONTROL_FLOW = ("cond", "scan", "while")
_ITEM_BY_ITEM = frozenset("add convert_element_type div max min mul neg select_n sub".split())


def _update_of(equation: Equation) -> int | None:
    """Which operand it writes into its first, if that is one window of several items."""
    place = None
    if equation.primitive is lax.dynamic_update_slice_p:
        place = 1
    elif equation.primitive.name.startswith("scatter"):
        place = 2 if all(size == 1 for size in equation.invars[1].aval.shape[:-1]) else None
    if not place or not isinstance(array := equation.invars[0], core.Var):
        return None
    return place if size_of(array) > 1 and size_of(equation.invars[place]) > 1 else None


def _sharing(equation: Equation) -> list[Atom]:
    """The operands whose memory a result may have."""
    name, arrays = equation.primitive.name, jaxprs.variables(equation.invars)
    if name == "dynamic_update_slice" or name.startswith("scatter") or name in _RENAMING:
        arrays = jaxprs.variables(equation.invars[:1])
    elif not any(jaxprs.inner_jaxprs(equation)):
        return []
    sizes = {size_of(result) for result in equation.outvars}
    return [array for array in arrays if size_of(array) in sizes and size_of(array) > 1]


def _memories(jaxpr: Jaxpr, is_called: bool) -> dict[Atom, int]:
    """A bit for each piece of memory that is updated, by the arrays that may lie in it.

    The inputs of a jaxpr that `is_called` may all have been read from one another.
    """
    pairs = [(var, other) for e in jaxpr.eqns for var in _sharing(e) for other in e.outvars]
    pairs += itertools.pairwise(jaxpr.invars) if is_called else ()
    neighbours, bits = defaultdict[Atom, list[Atom]](list), dict[Atom, int]()
    for var, other in pairs:
        if is_called or size_of(var) == size_of(other):
            neighbours[var].append(other)
            neighbours[other].append(var)
    updated = jaxprs.variables([e.invars[0] for e in jaxpr.eqns if _update_of(e)])
    for number, array in enumerate(array for array in updated if array not in bits):
        for var in (pending := [array]):
            if var not in bits:
                bits[var] = 1 << number
                pending += neighbours[var]
    return {var: bit for var, bit in bits.items() if size_of(var) > 1}


class _Reads:
    """The rule for one jaxpr."""

    def __init__(self, memories: dict[Atom, int]) -> None:
        self.memories, self.read = memories, dict(memories)
        """The memory that a value would read, if all that leads to it were fused into it."""

    def _read_by(self, atoms: list[Atom]) -> int:
        bits = (self.read.get(var, 0) for var in jaxprs.variables(atoms))
        return functools.reduce(operator.or_, bits, 0)

    def _moves(self, builder: Builder, write: Equation, update: Atom) -> bool:
        """Whether an item of the update may come from another place of the array."""
        array, pending, seen = self.memories[write.invars[0]], [update], set()
        for atom in pending:
            if id(atom) in seen or not self._read_by([atom]) & array:
                continue
            seen.add(id(atom))
            if (maker := builder.maker(atom)) is None or atom.aval.shape != update.aval.shape:
                return True
            if maker.primitive.name in _ITEM_BY_ITEM:
                pending += maker.invars
            elif not _reads_the_window(maker, write):
                return True
        return False

    def __call__(self, builder: Builder, equation: Equation) -> list[Atom] | None:
        operands, place = list(equation.invars), _update_of(equation)
        moves = place and self._moves(builder, equation, operands[place])
        if place and moves:
            [operands[place]] = fenced(builder, equation, [operands[place]])
            builder.add(equation.replace(operands))
        read = 0 if equation.primitive is fence_p else self._read_by(operands)
        self.read.update({var: read | self.memories.get(var, 0) for var in equation.outvars})
        return list(equation.outvars) if moves else None


def _reads_the_window(read: Equation, write: Equation) -> bool:
    if (read.primitive, write.primitive) != (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
        return False
    pairs = zip(read.invars[1:], write.invars[2:], strict=False)
    is_there = all(a is b or value_of(a) == value_of(b) is not None for a, b in pairs)
    return read.invars[0] is write.invars[0] and is_there


def _without_plain_carries(body: Jaxpr, memories: dict[Atom, int]) -> dict[Atom, int]:
    """XLA does recognize an array that a loop carries in one shape, and then fuses with care."""
    ends = [{memories.get(var) for var in jaxprs.variables(x)} for x in (body.invars, body.outvars)]
    plain = ends[0] & ends[1]
    for equation in body.eqns:
        is_write = equation.primitive is lax.dynamic_update_slice_p
        plain -= set() if is_write else {memories.get(var) for var in equation.outvars}
    return {var: 0 if bit in plain else bit for var, bit in memories.items()}


def _fencing(jaxpr: Jaxpr, is_called: bool = False, is_repeated: bool = False) -> Jaxpr:
    jaxpr = jaxprs.with_equations(jaxpr, [jaxprs.with_inner(e, _pass_for(e)) for e in jaxpr.eqns])
    if not any(map(_update_of, jaxpr.eqns)):
        return jaxpr
    memories = _memories(jaxpr, is_called)
    memories = _without_plain_carries(jaxpr, memories) if is_repeated else memories
    return rewrite(jaxpr, _Reads(memories))


def _pass_for(equation: Equation) -> Pass:
    if equation.primitive is loop_p and equation.params["length"] != 1:
        return _in_a_loop
    return finish_moved_items if equation.primitive.name in _CONTROL_FLOW else _in_a_call


finish_moved_items = jaxprs.once_per_jaxpr(_fencing)
_in_a_call = jaxprs.once_per_jaxpr(functools.partial(_fencing, is_called=True))
_in_a_loop = jaxprs.once_per_jaxpr(functools.partial(_fencing, is_repeated=True))
