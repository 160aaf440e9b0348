"""An identity that XLA cannot fuse across, and that waits for all of its operands.

`lax.optimization_barrier` would do, but up to JAX 0.10 the CPU's compiler removes it before it
fuses. A call that must not be inlined stays.
"""

from jax.experimental import scheduling_groups
from jax.extend.core import Primitive
from jax.interpreters import mlir

fence_p = Primitive("dy2st_fence")
fence_p.multiple_results = True
fence_p.def_impl(lambda *operands: operands)
fence_p.def_abstract_eval(lambda *operands: operands)
_call = scheduling_groups.xla_metadata_call(lambda *operands: operands, inlineable="false")
mlir.register_lowering(fence_p, mlir.lower_fun(_call))
