"""A whole program whose calls to the host keep their order inside it, unknown to JAX.

JAX dispatches a program with effects in Python, at many times the usual cost, in order to chain
them to those of other programs. A caller that waits for the program needs no such chain.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from dy2st.ir import interrupts, jaxprs
from dy2st.ir.jaxprs import Jaxpr

_awaited_p = Primitive("dy2st_awaited")
_awaited_p.multiple_results = True


def stage(function: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """`function(*inputs)`, and one more result, so that `call` always has one to wait for."""
    jaxpr, constants = jaxprs.record(lambda: [*function(*inputs), np.False_], [])
    return list(_awaited_p.bind(*constants, program=jaxpr))


def call(program: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """Run a jitted `stage` to its end, after the effects of earlier programs."""
    jax.effects_barrier()
    *outputs, last = program(*inputs)
    try:
        last.block_until_ready()
    finally:
        if interrupts.is_interrupted():  # It is about to stop, and must say nothing more.
            last.block_until_ready()
    return outputs


def _lower(context: Any, *operands: Any, program: Jaxpr) -> Any:
    inner = context.replace(tokens_in=mlir.TokenSet.create([*program.effects]), tokens_out=None)
    return mlir.lower_fun(lambda *inputs: jaxprs.run(program, *inputs))(inner, *operands)


_awaited_p.def_abstract_eval(lambda *_, program: jaxprs.types_of(program.outvars))
mlir.register_lowering(_awaited_p, _lower)
