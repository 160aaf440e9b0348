"""XLA's options for a direct call. One that the user has set is left as it is."""

import functools
import os

import jax
import numpy as np

_LLVM_LEVEL, _VECTOR_BITS = "xla_backend_optimization_level", "xla_cpu_prefer_vector_width"
_EFFORTS = {"jax_disable_most_optimizations": False, "jax_optimization_level": "UNKNOWN"}
"""The user's other ways to choose a level, with their defaults."""


def for_cpu() -> dict[str, int]:
    """LLVM's higher levels take a quarter of XLA's time, and leave its loops no faster."""
    options = {_VECTOR_BITS: 512} if _has_wide_vectors() else {}
    if all(jax.config.values.get(name, default) == default for name, default in _EFFORTS.items()):
        options[_LLVM_LEVEL] = 1
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}


@functools.cache
def _has_wide_vectors() -> bool:
    """Processors from before Ice Lake have them too, but slow their clock to use them."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return "AVX512_ICL" in [*extensions.get("baseline", ()), *extensions.get("found", ())]
