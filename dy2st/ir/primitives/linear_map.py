"""A linear function with a hand-written transpose, as a JAX primitive.

`jax.custom_vjp` gives up forward mode and `linear_call` gives up `vmap`. This keeps both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Effects, Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Arrays = dict[str, Array]
"""Arrays by name. A tangent or cotangent that is left out is a symbolic zero."""


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A function of residuals and tangents that is linear in the tangents."""

    push: Callable[[Any, Arrays], Arrays]
    """From the residuals (a pytree) and the input tangents to the output tangents."""
    pull: Callable[[Any, Arrays], Arrays]
    """From the residuals and some output cotangents to the input cotangents that are not zero."""
    out_avals: dict[str, Any]
    effects: Effects
    """The effects of `push`."""

    def __call__(self, residuals: Any, tangents: Arrays) -> Arrays:
        operands, tree = jax.tree.flatten((residuals, tangents))
        outputs = _linear_p.bind(*operands, linear_map=self, tree=tree)
        return dict(zip(self.out_avals, outputs, strict=True))

    def __repr__(self) -> str:
        return f"LinearMap(outputs={list(self.out_avals)})"


def _evaluate(*operands: Array, linear_map: LinearMap, tree: Any) -> list[Array]:
    outputs = linear_map.push(*tree.unflatten(operands))
    return [outputs[name] for name in linear_map.out_avals]


def _abstract_evaluate(*_: Any, linear_map: LinearMap, tree: Any) -> tuple[list[Any], Effects]:
    return list(linear_map.out_avals.values()), linear_map.effects


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def evaluate(moved: dict[int, Array]) -> list[Array]:
        return _evaluate(*(moved.get(i, x) for i, x in enumerate(operands)), **params)

    return jax.jvp(evaluate, ({i: operands[i] for i in moving},), (moving,))


def _transpose(
    cotangents: Sequence[Any], *operands: Any, linear_map: LinearMap, tree: Any
) -> list[Array | None]:
    residuals, tangents = tree.unflatten(operands)
    given = {
        name: cotangent
        for name, cotangent in zip(linear_map.out_avals, cotangents, strict=True)
        if not isinstance(cotangent, ad.Zero)
    }
    pulled = linear_map.pull(residuals, given) if given else {}
    for_residuals: list[Array | None] = [None] * (len(operands) - len(tangents))
    return for_residuals + [
        pulled.get(name) if ad.is_undefined_primal(tangent) else None
        for name, tangent in tangents.items()
    ]


def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    linear_map: LinearMap,
    tree: Any,
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        outputs = _linear_p.bind(*operands, linear_map=linear_map, tree=tree)
        return outputs, [None] * len(outputs)
    residual_dims, tangent_dims = tree.unflatten(dims)

    def vmap(function: Callable[..., Arrays], *in_axes: Any) -> Callable[..., Arrays]:
        return jax.vmap(
            function,
            in_axes,
            axis_name=axis.name,
            axis_size=axis.size,
            spmd_axis_name=axis.spmd_name,
        )

    def pull(residuals: Any, cotangents: Arrays) -> Arrays:
        # A shared input gets one cotangent per row, summed only here at the end. That is what
        # lets a loop discard all that a finished row computes.
        rows = vmap(linear_map.pull, residual_dims, 0)(residuals, cotangents)
        return {
            name: rows[name].sum(0) if dim is None else jnp.moveaxis(rows[name], 0, dim)
            for name, dim in tangent_dims.items()
            if name in rows
        }

    batched = replace(
        linear_map,
        push=vmap(linear_map.push, residual_dims, tangent_dims),
        pull=pull,
        out_avals={
            name: unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
            for name, aval in linear_map.out_avals.items()
        },
    )
    outputs = _linear_p.bind(*operands, linear_map=batched, tree=tree)
    return outputs, [0] * len(outputs)


_linear_p = Primitive("dy2st_linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_effectful_abstract_eval(_abstract_evaluate)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
