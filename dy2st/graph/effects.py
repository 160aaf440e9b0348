"""Calling Python from a running program, once, in order, and only on the path taken.

`jax.debug.callback` alone falls short: `jax.checkpoint` repeats it in the backward pass, and under
`vmap` it fires for rows that took the other branch. So it is wrapped in a primitive with a mask.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_host_call = Primitive("dy2st_host_call")
_host_call.multiple_results = True


def call_on_host(
    action: Callable[..., None], mask: Any, values: Sequence[Any], ordered: bool = True
) -> None:
    """Run `action(*values)` when the program gets here, if `mask` is true."""
    _host_call.bind(mask, *values, action=action, ordered=ordered)


def _run(mask: Any, *values: Any, action: Callable[..., None], ordered: bool) -> list[Any]:
    def if_reached(mask: Any, *values: Any) -> None:
        if mask:
            action(*values)

    jax.debug.callback(if_reached, mask, *values, ordered=ordered)
    return []


def _run_unless_masked(mask: Any, *values: Any, **options: Any) -> list[Any]:
    """A callback costs a hundred times more than the `cond` that avoids it."""
    lax.cond(mask, lambda: _run(True, *values, **options), lambda: [])
    return []


@functools.cache
def _callback_effects(ordered: bool) -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=ordered))().effects


def _each_row(operands: Sequence[Any], axes: Sequence[int | None], **options: Any) -> Any:
    mapped = {i: jax.numpy.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one_row(_: None, row: dict[int, Any]) -> tuple[None, None]:
        _host_call.bind(*(row.get(i, whole) for i, whole in enumerate(operands)), **options)
        return None, None

    lax.scan(one_row, None, mapped)
    return [], []


_host_call.def_impl(_run)
_host_call.def_effectful_abstract_eval(lambda *_, action, ordered: ([], _callback_effects(ordered)))
mlir.register_lowering(_host_call, mlir.lower_fun(_run_unless_masked, multiple_results=True))
batching.primitive_batchers[_host_call] = _each_row
ad.primitive_jvps[_host_call] = lambda values, _, **options: (
    _host_call.bind(*values, **options),
    [],
)
