"""The programs of one piece of a function that runs in Python, where they are worth their call."""

from typing import Any, NoReturn

import numpy as np

from dy2st.errors import Refusal
from dy2st.function import race, writes
from dy2st.function.cache import Cache
from dy2st.function.programs import EagerEntry, Entry, Options, Program
from dy2st.function.tracing import Invocation, Tracing
from dy2st.host.expressions import Guard
from dy2st.host.fast_call import FastCall
from dy2st.ir.collector import collector_paused
from dy2st.ir.jax_compat import is_eager

MAX_BUILDS = 4
MAX_BUILDS_WITH_LOOP = 8
MOST_REGIONS = 4000
"""A function with more arms and loop bodies would take a minute or more to compile."""
_MISSES_PER_HIT = 32
_MAX_IDLE_CALLS = 100
"""How long a piece that has branches is watched for a path that is worth compiling."""

# What a program's call costs, in eager operations.
_CALL_COST, _NUMPY_INPUT_COST, _GUARDS_PER_OPERATION = 3, 4, 100


class LeftToPython(Exception):
    """Nothing has run. With a `why` or a `refusal`, that holds for all later calls too."""

    def __init__(self, why: str = "", refusal: Refusal | None = None) -> None:
        self.why, self.refusal = refusal.cause if refusal else why, refusal


def _when_slower(lost: race.Race) -> FastCall:
    def leave(*_: Any) -> NoReturn:
        raise LeftToPython(f"{lost.rival} is faster")

    return leave


class PieceCache(Cache):
    """Raises `LeftToPython` where a program would be refused, or would not pay."""

    def __init__(
        self,
        whole: Cache,
        tests_identity: bool = False,
        native_of: race.NativeOf = lambda function: function,
    ) -> None:
        options = Options(max_list_length=whole.options.max_list_length)
        super().__init__(f"a piece of {whole.name}", options)
        self._whole, self.notes = whole, whole.notes
        self._native_of = native_of
        self._builds = self._idle_calls = self._hits = self._misses = 0
        self._has_loop, self._tests_identity = False, tests_identity

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_eager():
            builds, result = self._builds, super().run(target, args, kwargs)
            self._hits += builds == self._builds
            self._whole.pieces_run += 1
            return result
        # Under `grad`, tracers reach variables and objects just as the Python around puts them.
        reset = writes.state_is_scratch.set(True)
        try:
            return super().run(target, args, kwargs)
        finally:
            writes.state_is_scratch.reset(reset)

    def _before_build(self) -> None:
        if self._builds >= (MAX_BUILDS_WITH_LOOP if self._has_loop else MAX_BUILDS):
            # A loop gains so much that its programs are worth looking through on each call.
            self._misses += 1
            goes_on = self._has_loop and self._misses <= _MISSES_PER_HIT * (self._hits + 1)
            raise LeftToPython("" if goes_on else "its shapes or values keep changing")

    def _build(self, invocation: Invocation, failed: list[Guard], reason: str = "") -> Entry:
        self._builds += not reason
        with collector_paused():
            try:
                entry = super()._build(invocation, failed, reason)
                self._whole.trace_count += isinstance(entry, Program)
                return entry
            except LeftToPython as left:  # Its traceback would keep the trace from being freed.
                why, refusal = left.why, left.refusal and left.refusal.detached()
        raise LeftToPython(why, refusal)

    def _program(self, tracing: Tracing) -> Entry:
        tracing.options.is_piece, tracing.options.tests_identity = True, self._tests_identity
        if not self._whole.options.full_graph:  # Each callee is tried in turn, so less is spent.
            tracing.options.most_regions = MOST_REGIONS // 4
        program = Program(tracing, self.options)
        trace = tracing.trace
        inputs = [entry.real for entry in trace.shadows.inputs.values()]
        guards = len(program.steps) // _GUARDS_PER_OPERATION
        copies = sum(isinstance(real, np.ndarray) for real in inputs)
        cost = _CALL_COST + _NUMPY_INPUT_COST * copies + guards
        cost = 1 if self._whole.options.full_graph else cost  # As between a generator's yields.
        self._has_loop |= trace.notes.has_loop
        if trace.notes.has_loop or len(program.graph.jaxpr.eqns) >= cost:
            race.enter(program, trace, _when_slower, self._native_of)
            return program
        if self.trace_count or (trace.notes.by_site and not guards):
            return EagerEntry(tracing, self._idle, lenient=self._builds > 1)
        raise LeftToPython("it has too little to compile")

    def _idle(self, *_: Any) -> NoReturn:
        self._idle_calls += 1
        is_hopeless = self._idle_calls > _MAX_IDLE_CALLS and not self.trace_count
        raise LeftToPython("it has too little to compile" if is_hopeless else "")

    def _when_refused(self, refusal: Refusal) -> NoReturn:
        raise LeftToPython(refusal=refusal)

    def _when_raising(self, refusal: Refusal) -> Any:
        return self._idle
