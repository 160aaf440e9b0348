"""Calling Python from a running program, once, in order, and only on the path taken.

`jax.debug.callback` alone falls short: `jax.checkpoint` repeats it in the backward pass, and under
`vmap` it fires for rows that took the other branch. So it is wrapped in a primitive with a mask.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dy2st.ir import interrupts, jaxprs, widths

host_call_p = Primitive("dy2st_host_call")
host_call_p.multiple_results = True


class Order(enum.Enum):
    """Whether a program's calls to the host must keep their order, and across how many devices."""

    NONE = enum.auto()
    ONE_DEVICE = enum.auto()
    SEVERAL_DEVICES = enum.auto()
    """JAX has another kind of ordered callback for those, which `vmap` and `checkpoint` refuse."""


class Counted(functools.partial[None]):
    """An action that counts its calls, so that a second run can skip those of the first."""


def call_on_host(
    action: Callable[..., None], mask: Any, values: Sequence[Any], order: Order = Order.ONE_DEVICE
) -> None:
    """Run `action(*values)` when the program gets here, if `mask` is true.

    A 64-bit value arrives as a NumPy array, unless the user has turned `jax_enable_x64` on.
    """
    bind = functools.partial(host_call_p.bind, action=action, order=order)
    widths.compute_as([jax.typeof(value).dtype for value in values], bind, mask, *values)


def keeps_order_on_one_device(jaxpr: jaxprs.Jaxpr) -> bool:
    """Whether it has such calls, and no effect of another kind."""
    if not jaxpr.effects or jaxpr.effects != _callback_effects(Order.ONE_DEVICE):
        return False
    return any(e.primitive is host_call_p for e in jaxprs.equations(jaxpr))


def _run(mask: Any, *values: Any, action: Callable[..., None], order: Order) -> list[Any]:
    dtypes = [jax.typeof(value).dtype for value in values]
    narrowed = [*map(widths.is_narrowed, dtypes)]

    def if_reached(mask: Any, *values: Any) -> None:
        if interrupts.is_interrupted():
            raise KeyboardInterrupt  # It ends the program, even in a loop that cannot be stopped.
        if mask:
            triples = zip(values, dtypes, narrowed, strict=True)
            action(*(_from_words(x, dtype) if cut else x for x, dtype, cut in triples))

    pairs = zip(values, narrowed, strict=True)
    values = tuple(widths.compute(_as_words, x) if cut else x for x, cut in pairs)
    if order is Order.SEVERAL_DEVICES:
        io_callback(if_reached, None, mask, *values, ordered=True)
    else:
        jax.debug.callback(if_reached, mask, *values, ordered=order is Order.ONE_DEVICE)
    return []


def _as_words(value: Any) -> Any:
    """JAX narrows a callback's operands, so 64-bit ones travel as their bits."""
    if jnp.iscomplexobj(value):
        value = jnp.stack([value.real, value.imag], axis=-1)
    return lax.bitcast_convert_type(value, np.uint32)


def _from_words(words: Any, dtype: np.dtype[Any]) -> Any:
    shape = words.shape[: -2 if dtype.kind == "c" else -1]
    return np.array(words).reshape(-1).view(dtype).reshape(shape)


def _run_unless_masked(mask: Any, *values: Any, **options: Any) -> list[Any]:
    """A callback costs a hundred times more than the `cond` that avoids it."""
    if options["order"] is Order.SEVERAL_DEVICES:
        return _run(mask, *values, **options)
    lax.cond(mask, lambda: _run(True, *values, **options), lambda: [])
    return []


@functools.cache
def _callback_effects(order: Order) -> Any:
    return jax.make_jaxpr(lambda: _run(True, action=print, order=order))().effects


def _each_row(
    operands: Sequence[Any], axes: Sequence[int | None], action: Callable[..., None], order: Order
) -> Any:
    """One call for all rows, if any is reached. The host goes through them, and not the device."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    mask, *values = (x if axis is None else _rows_first(x, axis) for x, axis in pairs)

    def rows(reached: Any, *batches: Any) -> None:
        for index in np.flatnonzero(reached):
            given = zip(batches, axes[1:], strict=True)
            action(*(x if axis is None else _row(x, index) for x, axis in given))

    reached = jnp.broadcast_to(mask, (size,))
    call_on_host(rows, reached.any(), [reached, *values], order)
    return [], []


def _rows_first(batch: Any, axis: int) -> Any:
    return widths.compute_as([batch.dtype], lambda: jnp.moveaxis(batch, axis, 0))


def _row(batch: Any, index: np.intp) -> Any:
    if isinstance(batch, np.ndarray) or jnp.issubdtype(batch.dtype, jax.dtypes.extended):
        return batch[index, ...]
    return jax.device_put(np.asarray(batch)[index, ...], batch.sharding)


host_call_p.def_impl(_run)
host_call_p.def_effectful_abstract_eval(lambda *_, action, order: ([], _callback_effects(order)))
mlir.register_lowering(host_call_p, mlir.lower_fun(_run_unless_masked, multiple_results=True))
batching.primitive_batchers[host_call_p] = _each_row
ad.primitive_jvps[host_call_p] = lambda values, _, **options: (
    host_call_p.bind(*values, **options),
    [],
)
