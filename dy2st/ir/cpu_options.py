"""What XLA is told when it compiles a direct call for the CPU. The user's own settings are kept.

Vectors of 512 bits would be faster too, but with them JAX 0.10.2 gets `atan` wrong.
"""

import os

import jax
import jax.numpy as jnp
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Equation, Jaxpr, product_sizes, size_of

_LLVM_LEVEL, _SKIPPED = "xla_backend_optimization_level", "xla_disable_hlo_passes"
_EFFORTS = {"jax_disable_most_optimizations": False, "jax_optimization_level": "UNKNOWN"}
"""The user's other ways to choose a level, with their defaults."""
_SHORT, _IN_CACHE, _FOR_ONE_THREAD = 32, 2**14, 2**20
_MOST_DRIFT = 2**12 * 2.0**-23
"""Terms times epsilon. A sum of 4,096 equal float32s is then off by under 5 in a million."""
_ROUNDING = ("reduce", "reduce_prod", "reduce_sum")


def cpu_options(jaxpr: Jaxpr) -> dict[str, int | str]:
    options, flags = dict[str, int | str](), os.environ.get("XLA_FLAGS", "")
    efforts = (jax.config.values.get(name, usual) != usual for name, usual in _EFFORTS.items())
    if _LLVM_LEVEL not in flags and not any(efforts):
        # Higher levels take a quarter of XLA's time, and leave its loops no faster.
        options[_LLVM_LEVEL] = 1
    may_need_trees = jaxpr.is_high or any(map(_needs_a_tree, jaxprs.equations(jaxpr)))
    if _SKIPPED not in flags and not may_need_trees:
        # It makes two or three kernels of a reduction, which together are slower than one.
        options[_SKIPPED] = "tree_reduction_rewriter"
    return options


def _needs_a_tree(equation: Equation) -> bool:
    """Whether it is a reduction that must go in stages: to stay exact, in cache or on all cores."""
    name = equation.primitive.name
    if equation.primitive is lax.dot_general_p:
        _, rows, columns, terms = product_sizes(equation)
        return min(rows, columns) == 1 and _drifts(equation, terms)
    axes = equation.params.get("dimensions" if name == "reduce" else "axes")
    if not (name.startswith("reduce") and axes):
        return False
    size, rank = size_of(equation.invars[0]), equation.invars[0].aval.ndim
    if size > (_FOR_ONE_THREAD if rank - 1 in axes else _IN_CACHE):
        return True
    return name in _ROUNDING and _drifts(equation, size / max(size_of(equation.outvars[0]), 1))


def _drifts(equation: Equation, terms: float) -> bool:
    dtypes = [t.dtype for t in jaxprs.types_of(equation.outvars)]
    errors = [float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.inexact)]
    return terms > _SHORT and terms * max(errors, default=0) > _MOST_DRIFT
