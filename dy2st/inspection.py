"""Looking at values inside a running program."""

import ast
import collections
import functools
import linecache
import sys
from dataclasses import dataclass
from types import CellType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Site, current_site
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.ir.primitives.gradient_hook import on_gradient
from dy2st.ir.primitives.host_call import call_on_host
from dy2st.staging.effects import stage_effect
from dy2st.staging.trace import current

T = TypeVar("T")

_PHASES = ("forward", "backward", "both")

print_counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
"""How often each `Print` with a `first_n` has printed, by place, message and phase."""


@dataclass(frozen=True)
class _Printer:
    """The options of one call of `Print`."""

    site: Site
    message: str | None
    first_n: int
    summarize: int
    shows_name: bool
    shows_type: bool
    shows_shape: bool

    def show(self, phase: str, value: Any) -> None:
        if self.first_n >= 0:
            key = (self.site[:2], self.message, phase)
            if print_counts[key] >= self.first_n:
                return
            print_counts[key] += 1
        array = np.asarray(value)
        items = array.ravel() if self.summarize < 0 else array.ravel()[: self.summarize]
        parts = [self.message, "(gradient)" if phase == "backward" else None]
        parts.append(f"name={_argument_text(self.site)}" if self.shows_name else None)
        parts.append(f"dtype={array.dtype}" if self.shows_type else None)
        parts.append(f"shape={array.shape}" if self.shows_shape else None)
        data = " ".join([*map(str, items), *(["..."] if items.size < array.size else [])])
        print(*filter(None, parts), f"data=[{data}]")


def Print(
    x: T,
    message: str | None = None,
    first_n: int = -1,
    summarize: int = 20,
    print_phase: str = "both",
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
) -> T:
    """Return `x`, and print it in the forward pass and its gradient in the backward pass.

    It prints at most `first_n` times in each phase, and at most `summarize` elements; -1 lifts
    either limit. An array has no name of its own, so the name shown is the argument as written.
    """
    if print_phase not in _PHASES:
        raise ValueError(f"print_phase must be one of {_PHASES}, not {print_phase!r}")
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"Print needs an array, not {type(x).__name__}")
    trace, frame = current(), sys._getframe(1)
    site = (trace and current_site()) or Site(frame.f_code.co_filename, frame.f_lineno, "")
    switches = print_tensor_name, print_tensor_type, print_tensor_shape
    text = None if message is None else str(message)
    printer = _Printer(site, text, int(first_n), int(summarize), *switches)
    if print_phase != "backward":
        show = functools.partial(printer.show, "forward")
        if trace:
            stage_effect(trace, show, x)
        elif runs_now():
            show(jax.lax.stop_gradient(x) if isinstance(x, Tracer) else x)
        else:
            call_on_host(show, True, [x])
    if (
        print_phase == "forward"
        or not isinstance(x, Tracer)
        or not jnp.issubdtype(x.dtype, jnp.inexact)
    ):
        return x
    reached = trace.reached(replays=True) if trace else None
    mask = jnp.asarray(True) if reached is None else reached
    return on_gradient(functools.partial(printer.show, "backward"), mask, x)  # type: ignore[no-any-return]


def tap(x: T, name: str) -> T:
    """Return `x`, and name it so that a saved model can be asked for it by `run(fetch=...)`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"a tap's name must be a non-empty string, not {name!r}")
    trace = current()
    if trace and trace.options.taps is not None:
        cell = trace.options.taps.setdefault(name, CellType())
        trace.journal.protect(cell)
        cell.cell_contents = x
    return x


@functools.lru_cache(maxsize=256)
def _argument_text(site: Site) -> str:
    try:
        tree = ast.parse("".join(linecache.getlines(site.file)))
    except (SyntaxError, ValueError):
        return "array"
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.lineno == site.line and node.args:
            if ast.unparse(node.func).endswith("Print"):
                return ast.unparse(node.args[0])
    return "array"
