"""`x.at[i].set(v)`, `x.at[i].add(v)` and the like, as `dynamic_update_slice`.

On the CPU, one scatter keeps XLA from compiling a small loop into a single kernel.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.passes.updates import changes_only_weakness
from dy2st.ir.rewriting import Builder, everywhere

_UPDATES: dict[Any, Any] = {
    primitives.scatter_p: lambda old, new: new,
    primitives.scatter_add_p: lambda old, new: old | new if old.dtype == bool else old + new,
    primitives.scatter_mul_p: lambda old, new: old & new if old.dtype == bool else old * new,
    primitives.scatter_min_p: lax.min,
    primitives.scatter_max_p: lax.max,
    lax.scatter_sub_p: lax.sub,
}


def _is_point_scatter(equation: Equation) -> bool:
    if equation.primitive not in _UPDATES:
        return False
    operand, indices, _ = (var.aval for var in equation.invars)
    numbers = equation.params["dimension_numbers"]
    has_room = all(type(size) is int and size for size in operand.shape)
    is_plain = has_room and getattr(operand.dtype, "kind", "V") in "biuf"
    is_whole = not any(operand.sharding.spec) and not numbers.operand_batching_dims
    return bool(indices.ndim == 1 and indices.dtype.kind == "i" and is_plain and is_whole)


def _update_slice(equation: Equation, operand: Any, values: Any, *indices: Any) -> list[Any]:
    """`indices` are scalars, or vectors of them."""
    indices = tuple(item for part in indices for item in (part if part.ndim else [part]))
    numbers = equation.params["dimension_numbers"]
    values = lax.expand_dims(values, numbers.inserted_window_dims)
    starts, fits = [jnp.zeros((), equation.invars[1].aval.dtype)] * operand.ndim, True
    for position, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = starts[axis] = indices[position]
        fits &= (start >= 0) & (start <= operand.shape[axis] - values.shape[axis])
    old = lax.dynamic_slice(operand, starts, values.shape, allow_negative_indices=False)
    new = _UPDATES[equation.primitive](old, values)
    if equation.params["mode"] != lax.GatherScatterMode.CLIP and fits is not True:
        new = lax.select(fits, new, old)
    return [lax.dynamic_update_slice(operand, new, starts, allow_negative_indices=False)]


def _pieces(builder: Builder, indices: Atom) -> list[Atom]:
    """The scalars that JAX packed into a vector, of which the other passes know more."""
    maker = builder.maker(indices)
    if maker and maker.primitive is lax.concatenate_p:
        return [piece for part in maker.invars for piece in _pieces(builder, part)]
    is_packed = maker and maker.primitive is lax.broadcast_in_dim_p and indices.aval.shape == (1,)
    return list(maker.invars) if maker and is_packed else [indices]


def _as_update(builder: Builder, equation: Equation) -> list[Atom] | None:
    if not _is_point_scatter(equation):
        return None
    operand, indices, values = equation.invars
    # JAX makes a weak array strong for the update, which would hide that it is one array.
    if (maker := builder.maker(operand)) and changes_only_weakness(maker):
        [operand] = maker.invars
    inputs = [operand, values, *_pieces(builder, indices)]
    return builder.replace(equation, functools.partial(_update_slice, equation), inputs)


update_slices = everywhere(_as_update)
