"""A product of a vector with a moving part of a matrix, as that part of its product with the whole.

    v @ a[:, i:]    becomes    (v @ a)[i:]

The part would be copied out on each trip, which takes longer than the product. The whole stays in
place, and the products of many trips may then become one.
"""

from typing import Any

from jax import lax

from dy2st.ir.arrays import has_kind
from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.passes.writing_arms import is_large
from dy2st.ir.rewriting import Builder

_LARGEST_WHOLE = 2
"""Times the part."""


def _made_by(builder: Builder, atom: Atom, primitive: Any) -> Equation | None:
    maker = builder.maker(atom)
    return maker if maker and maker.primitive is primitive else None


def _unmasked(builder: Builder, matrix: Atom, free: int) -> tuple[Atom, list[Atom]]:
    """Without the mask of a bounded axis, which is given too: its test and its filling."""
    if (select := _made_by(builder, matrix, lax.select_n_p)) and len(select.invars) == 3:
        test, blank = (_made_by(builder, x, lax.broadcast_in_dim_p) for x in select.invars[:2])
        is_along = test and tuple(test.params["broadcast_dimensions"]) == (free,)
        is_whole = test and test.invars[0].aval.shape == (matrix.aval.shape[free],)
        if test and blank and is_along and is_whole and not blank.invars[0].aval.shape:
            return select.invars[2], [test.invars[0], blank.invars[0]]
    return matrix, []


def as_part_of_a_product(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not lax.dot_general_p:
        return None
    contracted, batched = equation.params["dimension_numbers"]
    ranks = [atom.aval.ndim for atom in equation.invars]
    dtypes = {atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}
    if sorted(ranks) != [1, 2] or len(contracted[0]) != 1 or batched[0] or len(dtypes) > 1:
        return None
    side = ranks.index(2)
    free = 1 - contracted[side][0]
    part, mask = _unmasked(builder, equation.invars[side], free)
    window = _made_by(builder, part, lax.dynamic_slice_p)
    pad = _made_by(builder, window.invars[0], lax.pad_p) if window else None
    if not (window and pad and is_large(part) and has_kind(part.aval, "f")):
        return None
    widths, whole = pad.params["padding_config"], pad.invars[0]
    has_all_terms = whole.aval.shape[1 - free] == part.aval.shape[1 - free]
    is_plain = tuple(widths[1 - free]) == (0, 0, 0) and has_all_terms
    if not is_plain or size_of(whole) > _LARGEST_WHOLE * size_of(part):
        return None

    def compute(vector: Any, matrix: Any, padding: Any, start: Any, *mask: Any) -> list[Any]:
        product = lax.dot_general_p.bind(*[matrix, vector][:: 1 - 2 * side], **equation.params)
        padded = lax.pad(product, (vector * padding).sum(), [widths[free]])
        sizes = equation.outvars[0].aval.shape
        result = lax.dynamic_slice(padded, [start], sizes, allow_negative_indices=False)
        if not mask:
            return [result]
        return [lax.select_n(mask[0], lax.broadcast((vector * mask[1]).sum(), sizes), result)]

    operands = [equation.invars[1 - side], *pad.invars, window.invars[1 + free], *mask]
    return builder.replace(equation, compute, operands)
