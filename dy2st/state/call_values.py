"""Python numbers that keep changing between calls, such as a learning rate or a call counter.

Their arithmetic is recorded as steps of the call's host code, so it stays exact, and only what the
trace came to depend on becomes a guard: the outcome of a test, say, but not the number tested.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from dy2st.errors import Escape
from dy2st.host.expressions import Aspect, Code, Form, Source, calling
from dy2st.state.reads import Reads
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.protocol import Forms
from dy2st.values.scalars import Exact


class Pin(Escape):
    """Trace again with these numbers as plain values: a library would not take them as arrays."""

    def __init__(self, labels: set[str]) -> None:
        self.labels = labels


class Recorder(Protocol):
    """What a changing number needs of its trace's `Shadows`."""

    reads: Reads

    def input(self, source: Source, real: Any) -> Any: ...


class ExactPerCall(Exact):
    """A number that the host reads, or computes, anew for each call. `sample` is this call's."""

    def __init__(self, shadows: Recorder, source: Source, sample: Any) -> None:
        self.shadows, self.source, self.sample = shadows, source, sample
        self.labels = {source.label}
        """The outside numbers that it is computed from."""
        shadows.reads.guard_type(source, type(sample))

    def concrete(self) -> Any:
        self.shadows.reads.guard_value(self.source, self.sample)
        return self.sample

    def on_host(self, forms: Forms) -> Form:
        return self.source

    def staged(self) -> Any:
        if type(self.sample) is int:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
            if not limits.min <= self.sample <= limits.max:
                return self.concrete()
            code = Code("{} <= {} <= {}", int(limits.min), self.source, int(limits.max))
            self.shadows.reads.guard(code, self.source.label, Aspect.VALUE)
        elif not isinstance(self.sample, (*NUMBERS, np.number)):
            return self.concrete()
        return self.shadows.input(self.source, self.sample)


def apply_to_call_values(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Apply a pure function to plain values and at least one `ExactPerCall`."""
    first = next(arg for arg in args if isinstance(arg, ExactPerCall))
    try:
        sample = function(*(arg.sample if isinstance(arg, ExactPerCall) else arg for arg in args))
        is_plain = type(sample) in PLAIN or isinstance(sample, np.generic)
    except Exception:
        is_plain = False
    if not is_plain:
        return function(*(arg.concrete() if isinstance(arg, ExactPerCall) else arg for arg in args))
    operands = [arg.source if isinstance(arg, ExactPerCall) else arg for arg in args]
    source = first.shadows.reads.define(calling(function, *operands), first.source.label)
    result = ExactPerCall(first.shadows, source, sample)
    result.labels = {label for arg in args if isinstance(arg, ExactPerCall) for label in arg.labels}
    return result
