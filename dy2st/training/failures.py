"""Noticing a step whose gradients are not finite, and taking its update back."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def all_finite(arrays: Iterable[jax.Array], may_multiply: bool) -> jax.Array:
    return jnp.stack([_is_finite(array, may_multiply) for array in arrays]).all()


def _is_finite(array: jax.Array, may_multiply: bool) -> jax.Array:
    """A product is XLA's quickest way through a large matrix, and keeps each NaN and infinity."""
    if may_multiply and array.ndim > 1 and array.size > 4096 and array.dtype == jnp.float32:
        rows = array.reshape(-1, array.shape[-1])
        array = jnp.full(len(rows), 2.0**-40, jnp.float32) @ rows  # So small that no sum overflows.
    return jnp.isfinite(array).all()


@jax.jit
def unless_failed(failed: jax.Array, new: Tree, old: Tree) -> Tree:
    """The new arrays, or the old ones if the step has failed.

    On the CPU a select holds every update back until all gradients are known, and XLA then wakes
    its threads for them, which doubles the time of a small step. A loop of no trips costs nothing
    there, while another device would wait for the host to start it.
    """

    def chosen(takes_old: Any, arrays: Tree) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(takes_old, a, b), old, arrays)

    def in_place() -> Any:
        trips = failed.astype(jnp.int32)
        return jax.lax.fori_loop(0, trips, lambda i, now: chosen(i == 0, now), chosen(False, new))

    result: Tree = jax.lax.platform_dependent(cpu=in_place, default=lambda: chosen(failed, new))
    return result
