"""Having XLA run a program on the thread that calls it, for a caller that would only wait.

On the CPU it hands any program of over 1,000 operations to another thread, and the two wake-ups
take 20 to 100 µs. No option of a program prevents that. But one that owns a Python callback is
never handed over, so here it is given one that it never calls.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_same_thread_p = Primitive("dy2st_same_thread")
_same_thread_p.multiple_results = True


def stage(function: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """`function(*inputs)`. JAX would not put such a program in its persistent cache."""
    outputs = function(*inputs)
    is_spread = any(jax.typeof(output).sharding.mesh.size > 1 for output in outputs)
    if not outputs or is_spread or jax.config.values["jax_compilation_cache_dir"]:
        return outputs
    return [*outputs[:-1], *_same_thread_p.bind(outputs[-1])]


def _lower(context: Any, operand: Any) -> list[Any]:
    context.module_context.add_host_callback(tuple)
    return [operand]


_same_thread_p.def_impl(lambda operand: [operand])
_same_thread_p.def_abstract_eval(lambda operand: [operand])
mlir.register_lowering(_same_thread_p, _lower, cacheable=False)
