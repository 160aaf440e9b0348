"""Tracing again with an unlisted package rewritten, when running it as it is was refused."""

import re
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from dy2st.errors import Refusal, is_installed
from dy2st.ir.graph import Graph
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign.watch import NotForJax
from dy2st.state import unlisted
from dy2st.state.unlisted import Attempt

T = TypeVar("T")


def with_unlisted_packages(trace: Callable[[], T], on_refusal: Callable[[Refusal], None]) -> T:
    """If both ways are refused inside the package, the first refusal is the one to show."""
    first = Attempt(keeps_checks=True)
    try:
        return _as_they_are(trace, first)
    except Refusal as caught:
        if not first.met:
            raise
        on_refusal(refusal := caught)
    second = Attempt(rewritten=set(first.met))
    while True:
        try:
            return _run(trace, second)
        except Refusal as caught:
            if isinstance(caught, NotForJax):
                second = Attempt(second.rewritten | second.met)
            elif isinstance(refusal, NotForJax) or not _is_inside(caught, second.rewritten):
                raise
            else:
                raise refusal from None


def _as_they_are(trace: Callable[[], T], attempt: Attempt) -> T:
    """A package that took a tracer for a value may have done more with it than check it."""
    try:
        return _run(trace, attempt)
    except Refusal:
        if not attempt.has_pretended:
            raise
    attempt.keeps_checks = False
    return _run(trace, attempt)


def _run(trace: Callable[[], T], attempt: Attempt) -> T:
    reset = unlisted.attempt.set(attempt)
    try:
        return trace()
    finally:
        unlisted.attempt.reset(reset)


def _is_inside(refusal: Refusal, packages: set[str]) -> bool:
    """Whether it arose in one of them, or in another package that they use."""
    frames = [f for f, _ in traceback.walk_tb(refusal.__traceback__) if is_rewritten(f.f_code)]
    for frame in reversed(frames):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            return True
        if not is_installed(frame.f_code.co_filename):
            return False
    return not frames


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether two traces gave the same program, but for the addresses of its functions."""
    texts = {re.sub(r"0x[0-9a-f]+", "", str(graph.jaxpr)) for graph in (first, second)}
    return len(texts) == 1 and all(map(_are_equal, first.constants, second.constants))


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    with jax.core.eval_context():
        return bool(((a == b) | ((a != a) & (b != b))).all())
