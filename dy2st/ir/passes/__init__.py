"""The one list of passes that a graph goes through before JAX sees it.

Each takes a jaxpr and gives one with the same inputs, outputs and effects. See `ir/rewriting.py`.
"""

from dy2st.ir import jaxprs, paths, widths
from dy2st.ir.jaxprs import Jaxpr
from dy2st.ir.passes.bit_operations import use_bit_operations
from dy2st.ir.passes.loop_lowering import lower_loops
from dy2st.ir.passes.point_scatters import update_slices
from dy2st.ir.passes.selects import select_cheap_arms
from dy2st.ir.passes.unused_slopes import gate_unused_slopes
from dy2st.ir.rewriting import Pass

PASSES: list[Pass] = [
    jaxprs.without_dead_code,
    use_bit_operations,
    update_slices,
    gate_unused_slopes,
    paths.without_marks,
    select_cheap_arms,
    lower_loops,
]


@jaxprs.once_per_jaxpr
def finished(jaxpr: Jaxpr) -> Jaxpr:
    with widths.as_user():
        for apply in PASSES:
            jaxpr = apply(jaxpr)
    return jaxpr
