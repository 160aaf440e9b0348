"""Python numbers that keep changing between calls, such as a learning rate or a call counter.

Their arithmetic is recorded as steps of the call's host code, so it stays exact, and only what the
trace came to depend on becomes a guard: the outcome of a test, say, but not the number tested.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from dy2st.errors import Escape
from dy2st.state.reads import Aspect, Source
from dy2st.state.stand_ins import NUMBERS, PLAIN, Symbol

if TYPE_CHECKING:
    from dy2st.state.shadows import Shadows


class Pin(Escape):
    """Trace again with these numbers as plain values: a library would not take them as arrays."""

    def __init__(self, labels: set[str]) -> None:
        self.labels = labels


class CallValue(Symbol):
    def __init__(self, shadows: "Shadows", source: Source, sample: Any) -> None:
        self.shadows, self.source, self.sample = shadows, source, sample
        self.labels = {source.label}
        """The outside numbers that it is computed from."""
        shadows.reads.guard_type(source, type(sample))

    def concrete(self) -> Any:
        self.shadows.reads.guard_value(self.source, self.sample)
        return self.sample

    def staged(self) -> Any:
        if type(self.sample) is int:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
            if not limits.min <= self.sample <= limits.max:
                return self.concrete()
            code = f"{limits.min} <= {self.source.name} <= {limits.max}"
            self.shadows.reads.guard(code, self.source.label, Aspect.VALUE)
        elif not isinstance(self.sample, (*NUMBERS, np.number)):
            return self.concrete()
        return self.shadows.input(self.source, self.sample)


def apply_to_call_values(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Apply a pure function to plain values and at least one `CallValue`."""
    first = next(arg for arg in args if isinstance(arg, CallValue))
    try:
        sample = function(*(arg.sample if isinstance(arg, CallValue) else arg for arg in args))
        is_plain = type(sample) in PLAIN or isinstance(sample, np.generic)
    except Exception:
        is_plain = False
    if not is_plain:
        return function(*(arg.concrete() if isinstance(arg, CallValue) else arg for arg in args))
    reads = first.shadows.reads
    names = [arg.source.name if isinstance(arg, CallValue) else reads.quote(arg) for arg in args]
    source = reads.define(f"{reads.quote(function)}({', '.join(names)})", first.source.label)
    result = CallValue(first.shadows, source, sample)
    result.labels = {label for arg in args if isinstance(arg, CallValue) for label in arg.labels}
    return result
