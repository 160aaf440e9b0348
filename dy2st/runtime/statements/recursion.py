"""Recursion that an array ends, as a loop.

A function is traced anew for each call of itself, for as long as Python values may end that. Then
a loop takes over, whose trip runs the function on the arguments at the top of a stack. A recursive
call there does not descend. It pushes its arguments and abandons the trip, or in a tail call
replaces the top. Once a call has its result, its caller runs again from the start and is handed
that result. So what comes before a call that is no tail call must change nothing.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.runtime.kinds import bounded_lists
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.logic import choose
from dy2st.runtime.statements.exceptions import on_each_path
from dy2st.runtime.statements.frames import Frame
from dy2st.staging.array_types import type_of
from dy2st.staging.branches import branch, land
from dy2st.staging.exits import RETURN, Block, Jump
from dy2st.staging.loop_kinds import EndlessLoop
from dy2st.staging.loop_variables import Variables
from dy2st.staging.loops import Body
from dy2st.staging.merge import same_contents
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace, current
from dy2st.state.journal import Snapshot
from dy2st.values import operations
from dy2st.values.bounded_lists import tail_of
from dy2st.values.lazy import force, same
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank, binary, get_item, length
from dy2st.values.plain import PLAIN

MAX_DEPTH = 1000
"""Past this Python takes over, whose own limit then decides."""
_LONGEST_UNROLLED = 10
"""How deep it goes under staged branches while a Python value, such as a counter, still changes."""


class _Suspended(Exception):
    """Abandons a trip."""


class _Again(Refusal):
    """The loop was set up on a guess that turned out wrong, and has been put right."""


def in_tail(function: Any) -> Any:
    """The callee of a `return f(...)` that may be recursive."""
    trace = current()
    if trace is None or not trace.calls.frames:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        frame = trace.calls.frames[-1]
        frame.is_returning = True
        try:
            return operations.call(function, args, kwargs)
        finally:
            frame.is_returning = False

    return Direct(call)


def _call(method: Any, *args: object) -> Any:
    return operations.call(method, args, {})


class _Recursion:
    """What is known of one function that is calling itself."""

    def __init__(self, trace: Trace, function: FunctionType) -> None:
        self.trace, self.function = trace, function
        self.levels: list[tuple[int, Kwargs]] = []
        """The depth of regions and the arguments of each running call, but for the outermost."""
        self.loop: _Loop | None = None
        self.varying: set[str] = set()
        self.has_looped = self.needs_stack = False
        self.refusal: Refusal | None = None

    def run(self, given: Kwargs) -> Any:
        bound = inspect.BoundArguments(
            inspect.signature(self.function, follow_wrapped=False), given
        )
        return self.function(*bound.args, **bound.kwargs)

    def call(self, given: Kwargs) -> Any:
        if self.loop:
            return self.loop.inner_call(given)
        depth = self.trace.region.depth
        is_staged = bool(self.levels) and depth > self.levels[-1][0]
        is_endless = is_staged and all(map(_are_alike, given.values(), self.levels[-1][1].values()))
        is_deep = len({depth for depth, _ in self.levels}) >= _LONGEST_UNROLLED
        if self.has_looped or is_endless or (is_staged and is_deep and not self.refusal):
            try:
                return self._as_loop(given)
            except Refusal as refusal:
                if is_endless and self.refusal:
                    raise
                self.refusal, self.has_looped = refusal, False
        self.levels.append((depth, given))
        try:
            return self.run(given)
        finally:
            self.levels.pop()

    def _as_loop(self, given: Kwargs) -> Any:
        while True:
            self.loop = _Loop(self, given)
            try:
                result = self.loop.stage()
            except _Again:
                continue
            finally:
                self.loop = None
            self.has_looped = True
            self.trace.notes.imitates_python |= self.needs_stack
            self.trace.note("recursion staged as while_loop: an array decides when it ends")
            return result


def _are_alike(a: object, b: object) -> bool:
    """Whether a trace can tell them apart only by running."""
    if type(a) is type(b) is tuple and len(a) == len(b):
        return all(map(_are_alike, a, b))
    if type(a) in PLAIN or type(b) in PLAIN or same(a, b):
        return same(a, b)
    types = [type_of(v.data if isinstance(v, NumpyArray) else v) for v in (a, b)]
    return all(kind is not None for kind in types) and types[0].shape == types[1].shape


class _Loop:
    """One call, with all those that it leads to.

    A frame holds the arguments that vary, where its calls' results begin, and its depth.
    """

    def __init__(self, recursion: _Recursion, given: Kwargs) -> None:
        self.recursion, self.trace, self.given = recursion, recursion.trace, given
        self.varying = sorted(recursion.varying)
        self.frames: list[Any] = tracking.new([self._frame(given, 0, 0)])
        self.results: list[Any] = tracking.new([])

    def _frame(self, given: Kwargs, start: object, depth: object) -> Args:
        return *(given[name] for name in self.varying), start, depth

    def stage(self) -> Any:
        trace, body = (
            self.trace,
            Body(self.trace, Variables({}, (), set(), set(), {}), self._trip, True),
        )
        jump = land(trace, EndlessLoop(body).stage, RETURN)
        return jump and jump.value

    def _trip(self, position: object) -> Jump | None:
        def finish(outcome: Block) -> Jump | None:
            try:
                jump = outcome()
            except _Suspended:
                return None
            return self._return(jump and jump.value)

        def run() -> Jump:
            with self._watching():
                given = self.given | dict(zip(self.varying, values, strict=True))
                return Jump(RETURN, self.recursion.run(given))

        *values, self.start, self.depth = get_item(self.frames, -1)
        self.taken = tracking.new([self.start])
        return on_each_path(self.trace, run, finish, lambda e: isinstance(e.value, _Suspended))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        trace = self.trace
        self.before, self.handlers = Snapshot(trace.journal.now()), trace.errors.handlers
        self.level, outer = len(trace.calls.frames) + 1, trace.options.dropped_effects
        trace.journal.snapshots.append(self.before)
        effects: list[Any] = []
        trace.options.dropped_effects = effects if self.recursion.needs_stack else outer
        try:
            yield
        finally:
            trace.options.dropped_effects = outer
            trace.journal.snapshots.remove(self.before)
            if effects:
                raise self._refusal("prints")

    def _refusal(self, what: str) -> Refusal:
        return Refusal(Reason.RECURSION, f"{self.recursion.function.__name__}, which {what},")

    def _return(self, value: object) -> Jump | None:
        if not self.recursion.needs_stack:
            return Jump(RETURN, value)
        _call(list.pop, self.frames)
        self._keep_results(self.start)
        _call(list.append, self.results, value)
        has_more = operations.truth(self.frames)
        if isinstance(has_more, bool):
            return None if has_more else Jump(RETURN, value)
        return branch(self.trace, has_more, lambda: None, lambda: Jump(RETURN, value))

    def _keep_results(self, count: object) -> None:
        if tail_of(self.results) is not None:
            bounded_lists.truncate(self.trace, self.results, count)

    def inner_call(self, given: Kwargs) -> Any:
        trace, recursion, frames = self.trace, self.recursion, self.trace.calls.frames
        changed = {name for name, value in given.items() if not same(value, self.given[name])}
        is_tail = len(frames) == self.level and frames[-1].is_returning
        if changed - recursion.varying or not (is_tail or recursion.needs_stack):
            recursion.varying |= changed
            recursion.needs_stack |= not is_tail
            raise _Again(Reason.RECURSION, recursion.function.__name__)
        if trace.errors.handlers > self.handlers or any(f.handover for f in frames[self.level :]):
            raise self._refusal("calls itself inside a `try`, a `with` or a library")
        depth = binary("+", self.depth, 1)
        if not isinstance(is_deep := operations.truth(binary(">", depth, MAX_DEPTH)), bool):
            redo_in_python_if(trace, is_deep, f"recurses more than {MAX_DEPTH} calls deep")
        if is_tail:
            self._keep_results(self.start)
            operations.set_item(self.frames, -1, self._frame(given, self.start, depth))
            raise _Suspended

        def descend() -> None:
            self._check_nothing_changed()
            _call(list.append, self.frames, self._frame(given, length(self.results), depth))
            raise _Suspended

        if not self.results:
            descend()
        place = get_item(self.taken, 0)
        choose(binary("<", place, length(self.results)), lambda: None, descend)
        operations.set_item(self.taken, 0, binary("+", place, 1))
        return get_item(self.results, place)

    def _check_nothing_changed(self) -> None:
        for obj, contents in self.before.saved.values():
            if obj is not self.taken and not same_contents(contents, self.trace.journal.read(obj)):
                raise self._refusal("changes an object or a variable and then calls itself")


@operations.call.rule(FunctionType, Rank.USERS + 1)
def _call_again(trace: Trace, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    first: Frame | None = next((f for f in trace.calls.frames if f.code is function.__code__), None)
    if first is None:
        return DECLINED
    first.recursion = first.recursion or _Recursion(trace, function)
    if first.recursion.function is not function:
        return DECLINED
    try:
        tracking.opened(trace, function.__kwdefaults__)
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return DECLINED
    bound.apply_defaults()
    return first.recursion.call({name: force(value) for name, value in bound.arguments.items()})
