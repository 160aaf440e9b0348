"""An identity on floats that makes the CPU round them, as it does between two eager operations.

LLVM would fuse a product into the sum that follows, and XLA would regroup constants. Unlike a
fence, this stores nothing. It has no rules for transformations, so only a direct call may have it.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

settled_p = Primitive("dy2st_settled")


def settled(x: Any) -> Any:
    return settled_p.bind(x)


def _on_the_cpu(x: Any) -> Any:
    """It changes two NaNs into others. LLVM sees through tests on floats, or on a known sign."""
    bits = x
    with jax.enable_x64(True):
        for kind in (np.dtype(f"{letter}{x.dtype.itemsize}") for letter in "iu"):
            bits = lax.bitcast_convert_type(bits, kind)
            bits = lax.min(bits, lax.full_like(bits, np.iinfo(kind).max - 1))
        return lax.bitcast_convert_type(bits, x.dtype)


settled_p.def_impl(lambda x: x)
settled_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(settled_p, lambda _, x: [x])
mlir.register_lowering(settled_p, mlir.lower_fun(_on_the_cpu, False), platform="cpu")

hidden_p = Primitive("dy2st_hidden")
"""A constant that XLA takes for a variable. Unlike a bare barrier, it may be in a kernel."""
hidden_p.def_impl(lambda x: x)
hidden_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(hidden_p, mlir.lower_fun(lax.optimization_barrier, False))
