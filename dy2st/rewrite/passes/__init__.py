"""The passes, one construct each, in the order in which they run on each function."""

from dy2st.rewrite.passes.comprehensions import Comprehensions
from dy2st.rewrite.passes.control_flow import ControlFlow
from dy2st.rewrite.passes.generators import Generators
from dy2st.rewrite.passes.guard_clauses import GuardClauses
from dy2st.rewrite.passes.logic import Logic
from dy2st.rewrite.passes.matching import Matching
from dy2st.rewrite.passes.simplification import Simplification
from dy2st.rewrite.passes.tail_calls import TailCalls

PASSES = (
    Generators,
    Simplification,
    TailCalls,
    Comprehensions,
    Matching,
    GuardClauses,
    Logic,
    ControlFlow,
)
