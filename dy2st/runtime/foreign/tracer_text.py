"""Noticing text that code which is not converted built from a tracer.

Such code would put `JitTracer<float32[]>` where eager mode has digits. So while a trace runs,
tracers note what they answer to `repr`, and a string that holds such an answer is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dy2st.ir.jax_compat import Tracer
from dy2st.staging.trace import Trace
from dy2st.values.protocol import StandIn


@contextmanager
def noting_tracer_text(trace: Trace) -> Iterator[None]:
    """The caller holds the tracing lock."""
    original: Callable[[Any], str] = Tracer.__repr__

    def noted(tracer: Any) -> str:
        text = original(tracer)
        trace.calls.tracer_texts.add(text)
        return text

    Tracer.__repr__ = noted  # type: ignore[method-assign]
    try:
        yield
    finally:
        Tracer.__repr__ = original  # type: ignore[method-assign]


def shows_a_tracer(trace: Trace, value: object) -> bool:
    return type(value) is str and any(text in value for text in trace.calls.tracer_texts)


def without_tracers(trace: Trace, text: str) -> str:
    """A library's message, fit for the user, who has never seen a tracer or a stand-in."""
    for shown in sorted(trace.calls.tracer_texts, key=len, reverse=True):
        text = text.replace(shown, "<an array>")
    for name in _names_of(StandIn):
        text = text.replace(f"'{name}' object", "a value that arrays decide")
    return text


def _names_of(kind: type) -> list[str]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind.__name__, *(name for sub in subclasses for name in _names_of(sub))]
