"""dy2st: write ordinary Python, run it as one XLA program."""

from dy2st.comparison.compare import assert_equivalent, compare
from dy2st.errors import ConversionError, FallbackWarning
from dy2st.function.decorator import convert, to_static
from dy2st.function.switch import ProgramTranslator, enable_to_static, enable_to_static_guard
from dy2st.inspection import Print, tap
from dy2st.state.provenance import ignore_module, not_to_static

declarative = to_static

__all__ = [
    "ConversionError",
    "FallbackWarning",
    "Print",
    "ProgramTranslator",
    "assert_equivalent",
    "compare",
    "convert",
    "declarative",
    "enable_to_static",
    "enable_to_static_guard",
    "ignore_module",
    "not_to_static",
    "tap",
    "to_static",
]
