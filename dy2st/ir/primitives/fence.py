"""An identity that XLA cannot fuse across on the CPU, and that waits for all of its operands.

`lax.optimization_barrier` would do, but up to JAX 0.10 the CPU's compiler removes it before it
fuses. A call that must not be inlined stays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import scheduling_groups
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

fence_p = Primitive("dy2st_fence")
fence_p.multiple_results = True
_call = scheduling_groups.xla_metadata_call(lambda *operands: operands, inlineable="false")


def stored(x: Any) -> Any:
    """Computed once. XLA might compute it again for each use, and not round it alike."""
    return fence_p.bind(x)[0]


def _through_a_loop(*operands: Any) -> Any:
    """One trip, which XLA finds out too late to drop the loop."""

    def trip(state: tuple[Any, Any]) -> tuple[Any, Any]:
        return ~state[0], lax.optimization_barrier(state[1])

    start = lax.optimization_barrier(np.True_), operands
    return lax.while_loop(lambda state: state[0], trip, start)[1]


def _lower(context: Any, *operands: Any) -> Any:
    """JAX inlines all the calls of a saved model."""
    is_saved = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_through_a_loop if is_saved else _call)(context, *operands)


def _fenced(values: Sequence[Any]) -> list[Any]:
    """For tangents or cotangents, some of which may be symbolic zeros."""
    given = [value for value in values if type(value) is not ad.Zero]
    results = iter(fence_p.bind(*given) if given else ())
    return [value if type(value) is ad.Zero else next(results) for value in values]


fence_p.def_impl(lambda *operands: operands)
fence_p.def_abstract_eval(lambda *operands: operands)
mlir.register_lowering(fence_p, lambda _, *operands: operands)
mlir.register_lowering(fence_p, _lower, platform="cpu")
ad.primitive_jvps[fence_p] = lambda values, tangents: (fence_p.bind(*values), _fenced(tangents))
ad.primitive_transposes[fence_p] = lambda cotangents, *_: _fenced(cotangents)
batching.primitive_batchers[fence_p] = lambda values, axes: (fence_p.bind(*values), axes)
