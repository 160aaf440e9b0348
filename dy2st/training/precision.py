"""Mixed precision: what is cast to 16 bits, and the dynamic loss scale that float16 needs."""

from typing import Any

import jax
import jax.numpy as jnp

_DTYPES = {
    None: None,
    "float32": None,
    "mixed_bfloat16": jnp.dtype(jnp.bfloat16),
    "mixed_float16": jnp.dtype(jnp.float16),
}
FIRST_SCALE = 2.0**15
LARGEST_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


def compute_dtype(precision: Any) -> Any:
    if not isinstance(precision, str | None) or precision not in _DTYPES:
        raise ValueError(f"precision must be one of {list(_DTYPES)}, not {precision!r}")
    return _DTYPES[precision]


def cast(tree: Any, dtype: Any) -> Any:
    """Cast the floating-point arrays of a tree, unless `dtype` is None."""
    if dtype is None:
        return tree

    def cast_leaf(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(cast_leaf, tree)


def widened(written: Any, given: Any, kept: Any) -> Any:
    """What to keep when the network was `given` a cast of `kept`, and has `written` in its place.

    `nnx.scan` and the like write every weight back as it was, which must not round it to 16 bits.
    """
    if given.dtype == kept.dtype or written.shape != kept.shape:
        return written.astype(kept.dtype)
    return jnp.where(written == given, kept, written.astype(kept.dtype))


def first_scale() -> dict[str, Any]:
    return {"factor": jnp.float32(FIRST_SCALE), "good_steps": jnp.int32(0)}


def next_scale(scale: dict[str, Any], overflowed: Any) -> dict[str, Any]:
    """Halve the factor on an overflow, and double it after a long time without one."""
    good_steps = jnp.where(overflowed, 0, scale["good_steps"] + 1)
    grows = good_steps >= GROWTH_INTERVAL
    factor = scale["factor"] * jnp.where(overflowed, 0.5, jnp.where(grows, 2.0, 1.0))
    return {
        "factor": jnp.clip(factor, 1.0, LARGEST_SCALE),
        "good_steps": jnp.where(grows, 0, good_steps),
    }
