"""Drawing from a random stream, whose state is a variable of the program like any other.

There are three ways, and all give the stream's own numbers. Until a branch or a loop has drawn, the
host draws *ahead* and passes the results in. After that the state is a few arrays. A common draw is
then computed by a graph, and any other by a pure call to the host.
"""

import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code, Source, calling
from dy2st.host.streams import Engine, Run, Script, StateCell, engine_of, holder_of
from dy2st.ir import widths
from dy2st.ir.primitives.host_function import compute_on_host
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Region, Trace
from dy2st.state.adapters.callables import VALUE, cell_value, set_cell
from dy2st.state.call_values import ExactPerCall
from dy2st.state.shadows import Unread
from dy2st.values.lazy import force

_MAX_GRAPHS = 64
"""Each is a loop of its own, and XLA stalls on a long row of them."""
_COST_OF_A_DRAW = 100
"""That of the call itself, in numbers drawn."""
_GLOBAL_STREAMS = [vars(module)["random"].__self__ for module in (random, np.random)]


class _Ahead(Unread):
    """The state after `key` draws of the script. The program is given it only if it is read."""

    __slots__ = ()

    def compute(self) -> tuple[jax.Array, ...]:
        return self.real.state_inputs(self.key)  # type: ignore[no-any-return]


class Stream:
    """One stream of the caller's, as a trace sees it."""

    def __init__(self, trace: Trace, real: object, source: Source, engine: Engine) -> None:
        self.trace, self.real, self.source, self.engine = trace, real, source, engine
        self._script, self._graphs = Script(engine), Counter[Region]()
        self.positions: dict[int, list[ExactPerCall]] = {}
        """By the id of a drawn vector, its items, if they are positions in a history."""
        self._runs = [self._define(calling(Run, self._script, source))]
        """The call's `Run` after each draw. Each is read from the last, which keeps their order."""
        self._cell = CellType(self._ahead())
        place = self._define(calling(StateCell, engine, source))
        initial = {VALUE: cell_value(self._cell)}
        trace.shadows.remember(self._cell, StateCell(engine, real), place, initial)

    def _define(self, code: Code) -> Source:
        return self.trace.shadows.reads.define(code, self.source.label)

    def _ahead(self) -> _Ahead:
        def locate(done: int) -> Source:
            return self._define(calling(Run.after, self._runs[done], done))

        return _Ahead(self.trace.shadows, locate, len(self._script.draws), self)

    def _input(self, code: Code, example: object) -> Any:
        return self.trace.shadows.input(self._define(code), widths.exact(np.asarray(example)))

    def state_inputs(self, done: int) -> tuple[jax.Array, ...]:
        self._script.kept.add(done)
        run, parts = self._runs[done], enumerate(self.engine.read(self.engine.spare.stream))
        return tuple(self._input(calling(Run.state, run, done, n), a) for n, a in parts)

    def _move_to(self, state: object) -> None:
        self.trace.journal.before_write(self._cell)
        self.trace.budget.operations += 1
        set_cell(self._cell, state)

    @property
    def can_draw_ahead(self) -> bool:
        state = cell_value(self._cell)  # In an exception's handler it may be an earlier one.
        is_latest = isinstance(state, _Ahead) and state.key == len(self._script.draws)
        return is_latest and self.trace.region is self.trace.root

    def draw_ahead(self, draw: Callable[..., object], example: Any, *operands: Source) -> Any:
        script = self._script
        script.draws.append(draw)
        script.size += np.size(example) + _COST_OF_A_DRAW
        self._runs.append(self._define(calling(Run.draw, self._runs[-1], *operands)))
        self._move_to(self._ahead())
        code = calling(Run.result, self._runs[-1], len(script.draws) - 1)
        return None if example is None else self._input(code, example)

    def positions_ahead(self, draw: Callable[..., Any], *known: ExactPerCall) -> list[ExactPerCall]:
        """Integers that the host itself goes on with. `draw` gives a fixed number of them."""
        example = draw(self.engine.spare.stream, *(value.sample for value in known))
        self.draw_ahead(draw, None, *(value.source for value in known))
        return [self.last_on_host(int(number), place) for place, number in enumerate(example)]

    def last_on_host(self, sample: object, place: int | None = None) -> ExactPerCall:
        """The result of the last draw ahead, or an item of it, as a number that the host knows."""
        code = Code("{}.results[{}]", self._runs[-1], len(self._script.draws) - 1)
        code = calling(type(sample), code if place is None else Code("{}[{}]", code, place))
        return ExactPerCall(self.trace.shadows, self._define(code), sample)

    def draw_by_graph(self, graph: Callable[..., Any], *operands: object) -> jax.Array:
        """`graph(state, *operands)` gives the next state and the value."""
        body = self.trace.region
        while body.parent and body.first_run is None:
            body = body.parent
        self._graphs[body] += 1
        if self._graphs[body] > _MAX_GRAPHS:
            raise Refusal(Reason.TOO_LARGE, "the number of random draws in an unrolled loop")
        state, value = widths.compute(graph, force(cell_value(self._cell)), *operands)
        self._move_to(state)
        return value  # type: ignore[no-any-return]

    def draw_on_host(
        self, draw: Callable[..., object], operands: Sequence[jax.Array], example: object, name: str
    ) -> Any:
        """`draw(stream, *operands)`. If that raises, Python makes the whole call again."""
        state, like = force(cell_value(self._cell)), np.asarray(0 if example is None else example)
        function = functools.partial(_draw_purely, self.engine, draw, like, len(state))
        types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (like, np.array(False), *state)]
        value, has_failed, *state = widths.compute(
            compute_on_host, function, types, [*state, *operands], name
        )
        self._move_to(tuple(state))
        if operands:
            self.fail_if(has_failed, name)
        return value

    def fail_if(self, test: jax.Array, name: str) -> None:
        redo_in_python_if(self.trace, test, f"gives {name} parameters that are out of range")


def _draw_purely(
    engine: Engine, draw: Callable[..., object], like: NDArray[Any], count: int, *arrays: Any
) -> list[NDArray[Any]]:
    stream, state = engine.spare.stream, arrays[:count]
    engine.write(stream, state)
    try:
        result = draw(stream, *arrays[count:])
        value = np.asarray(0 if result is None else result, like.dtype)
    except Exception:
        value = None
    if value is None or value.shape != like.shape:
        return [like, np.array(True), *state]
    return [value, np.array(False), *engine.read(stream)]


def check_can_draw(trace: Trace, name: str) -> None:
    """Under `jit` and `vmap`, Python draws once for all runs, and a saved model has no stream."""
    is_transformed = not trace.is_direct(name) or any(frame.foreign for frame in trace.calls.frames)
    if is_transformed or trace.options.is_for_saving:
        raise Refusal(Reason.IMPURE_CALL, f"under jit or vmap or in a saved model, {name}")


def stream_for(trace: Trace, real: object, name: str) -> Stream:
    check_can_draw(trace, name)
    shadows, streams, key = trace.shadows, trace.calls.streams, id(holder_of(real))
    source = shadows.reads.define(Code("{}", real), "the random stream")
    if id(real) in shadows.atoms:
        source = shadows.atoms[id(real)][1]
        if real in _GLOBAL_STREAMS:  # The module's functions use it, whatever is passed later.
            shadows.reads.guard(Code("{} is {}", source, real), source.label, Aspect.ALIAS)
    engine, known = engine_of(real), streams.get(key)
    if engine is None or (known and known.engine is not engine):
        raise Refusal(Reason.IMPURE_CALL, name)
    if known and known.real is real:
        return known  # type: ignore[no-any-return]
    shadows.reads.guard(Code("{}({}) is {}", engine_of, source, engine), source.label, Aspect.TYPE)
    for other in streams.values():
        is_shared = Code("{0}({1}) is {0}({2})", holder_of, source, other.source)
        code = Code("({}) is {}", is_shared, other is known)
        shadows.reads.guard(code, source.label, Aspect.ALIAS)
    return known or streams.setdefault(key, Stream(trace, real, source, engine))  # type: ignore[no-any-return]
