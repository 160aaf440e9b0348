"""Letting the original function run where its program cannot win.

Python and NumPy need no dispatch to a device and no copy of their inputs, so a few large products,
or a few tiny operations, are faster as they are. Only a clock can tell. So a program that might
lose (`odds.py`) is timed on its first warm calls, and if it is slow enough, so is the original.
Each of these calls is a real one: nothing runs twice.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.function.odds import Odds
from dy2st.function.programs import Program
from dy2st.function.tracing import Invocation
from dy2st.host import fast_call
from dy2st.host.fast_call import MISS, FastCall
from dy2st.host.numbers import PLAIN_TYPES
from dy2st.host.result_numbers import Finish, finish_like
from dy2st.ir.jax_compat import is_eager
from dy2st.staging.trace import Trace
from dy2st.state.walk import parts_of, reachable
from dy2st.values.protocol import Contents

_CLEAR_LEAD, _ROUT, _TIE = 2.0, 20.0, 0.95
_PROGRAM_FIRST, _ORIGINAL_FIRST = "ppoooppoo", "ooppooopp"
"""Whose turn each heat is. They go in runs, as one's threads still spin when the other starts."""
_MOST_HEATS_IF_COLD = 11

clock: Callable[[], float] = time.perf_counter

NativeOf = Callable[[Any], Callable[..., Any]]
"""From the function that was traced, the one that runs in its place in Python."""
OnLoss = Callable[["Race"], FastCall]
"""Says how later calls are made."""


def enter(
    program: Program, trace: Trace, on_loss: OnLoss, native_of: NativeOf | None = None
) -> None:
    """A piece that loses runs as native code. With `native_of`, that is what is timed."""
    if odds := Odds.of(program.graph.jaxpr, trace):
        program.call = Race(program, trace, odds, on_loss, native_of)


class Race:
    """Takes the place of a program's call until it is known which way is faster."""

    def __init__(
        self,
        program: Program,
        trace: Trace,
        odds: Odds,
        on_loss: OnLoss,
        native_of: NativeOf | None,
    ) -> None:
        self.program, self.on_loss, self.compiled = program, on_loss, program.call
        self.odds, self.native_of, self.is_warm = odds, native_of, False
        self.rival = "NumPy" if odds.takes_numpy or trace.notes.stages_numpy else "Python"
        self.outside = [
            o.real for o in (*trace.shadows.origins.values(), *trace.shadows.records.values())
        ]
        """The caller's objects, until the first call has ended."""
        self.turns = _ORIGINAL_FIRST if odds.original_goes_first else _PROGRAM_FIRST
        self.with_numbers: Finish | None = None
        """Gives the original's result the program's kind of numbers, if that has any."""
        self.gives_jax_arrays = False
        self.ours: list[float] = []
        self.originals: list[float] = []

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_eager():
            return self.compiled(target, args, kwargs)
        heat = len(self.ours) + len(self.originals)
        is_ours = not self.is_warm or self.turns[heat : heat + 1] == "p"
        if is_ours:
            call = self.compiled
        elif self.with_numbers:  # Otherwise a loser is seldom guarded, or not at all.
            call = self.original
        elif self.guards(target, args, kwargs) is MISS:
            return MISS
        else:
            call, target = _run, self.native_of(target) if self.native_of else target
        start = clock()
        if (result := call(target, args, kwargs)) is MISS:
            return MISS
        if self.is_warm:
            for part in reachable([result], _items_of) if self.gives_jax_arrays else ():
                if isinstance(part, jax.Array):
                    part.block_until_ready()
            (self.ours if is_ours else self.originals).append(clock() - start)
            self._judge()
        elif not self._is_fair(result):
            self.program.call = self.compiled
        self.is_warm, self.outside = True, []
        return result

    def _is_fair(self, result: object) -> bool:
        """Whether the caller could not tell the two ways apart."""
        parts = [*reachable([result], _items_of)]
        if not self.native_of:
            self.with_numbers = finish_like(result)
            if not (self.with_numbers and self._has_callers_part(parts)):
                parts = [part for part in parts if type(part) not in PLAIN_TYPES]
        self.gives_jax_arrays = any(isinstance(part, jax.Array) for part in parts)
        if any(isinstance(part, np.ndarray) for part in parts):
            self.rival = "NumPy"
        if self.odds.is_mostly_jax and (self.gives_jax_arrays or self.rival != "NumPy"):
            return False
        return not any(type(part) in PLAIN_TYPES for part in parts)

    def _has_callers_part(self, parts: list[object]) -> bool:
        """Such a container must keep its items, and a tuple its identity."""
        held = [part for real in self.outside for part in (real, *(parts_of(real) or {}).values())]
        containers = (part for part in parts if isinstance(part, list | tuple | dict) and part)
        return not {*map(id, held)}.isdisjoint(map(id, containers))

    @functools.cached_property
    def original(self) -> FastCall:
        namespace = self.program.namespace
        run = f"{namespace.quote(_run)}(target, args, kwargs)"
        run = f"{namespace.quote(self.with_numbers)}({run})" if self.with_numbers else run
        transformed = f"{namespace.quote(self.compiled)}(target, args, kwargs)"
        body = [f"return {run} if {namespace.quote(is_eager)}() else {transformed}"]
        return fast_call.compile_call(namespace, self.program.steps_without_jit, body, [])

    @functools.cached_property
    def guards(self) -> FastCall:
        steps = self.program.steps_without_jit
        return fast_call.compile_call(self.program.namespace, steps, ["return"], [])

    def _judge(self) -> None:
        if not self.ours:
            return
        ours, heats = min(self.ours), len(self.ours) + len(self.originals)
        if not self.originals:
            if ours < self.odds.least_seconds:
                self.program.call = self.compiled
            return
        original = max(min(self.originals), 1e-9)
        may_catch_up = original - self.odds.cold_seconds < ours <= original
        if may_catch_up and heats < _MOST_HEATS_IF_COLD:
            return
        # One slow run of either may be bad luck, as with fresh memory, and the verdict is for good.
        ratio = ours / original
        slower = self.ours if ratio > 1 else self.originals
        is_clear = ratio < 1 / _ROUT or (slower[1:] and not 1 / _CLEAR_LEAD <= ratio <= _CLEAR_LEAD)
        if is_clear or heats >= len(self.turns):
            self.program.call = self.on_loss(self) if ratio > _TIE else self.compiled


def _run(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return Invocation(target, args, kwargs).run()


def _items_of(value: object) -> Contents | None:
    """JAX's own walk fails on keys that cannot be sorted, and on a list that holds itself."""
    return parts_of(value) if isinstance(value, list | tuple | dict) else None
