"""An identity that calls the host with its cotangent. Unlike `custom_vjp`, it allows `jvp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dy2st.ir.primitives.host_call import call_on_host

NAME = "dy2st_gradient_hook"
_hook = Primitive(NAME)


def on_gradient(action: Callable[[Any], None], mask: Any, value: Any) -> Any:
    """Return `value`. In a backward pass, run `action` on its gradient if `mask` is true."""
    return _hook.bind(value, mask, action=action, mapped=0)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[Any, Any]:
    (value, mask), (tangent, _) = primals, tangents
    return value, tangent if type(tangent) is ad.Zero else _hook.bind(tangent, mask, **options)


def _transpose(cotangent: Any, _: Any, mask: Any, *, action: Any, mapped: int) -> list[Any]:
    def report(mask: Any, gradient: Any) -> None:
        call_on_host(action, mask, [gradient])

    for _ in range(mapped):
        report = jax.vmap(report)
    report(mask, ad.instantiate_zeros(cotangent))
    return [cotangent, None]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, action: Any, mapped: int) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    rows = map(functools.partial(batching.bdim_at_front, size=size), operands, axes)
    return _hook.bind(*rows, action=action, mapped=mapped + 1), 0


_hook.def_impl(lambda value, mask, **_: value)
_hook.def_abstract_eval(lambda value, mask, **_: value)
mlir.register_lowering(_hook, lambda context, value, mask, **_: [value])
ad.primitive_jvps[_hook] = _jvp
ad.primitive_transposes[_hook] = _transpose
batching.primitive_batchers[_hook] = _batch
