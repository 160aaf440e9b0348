"""`with` statements."""

import contextlib
from collections.abc import Callable
from typing import Any

from dy2st.errors import Escape, Reason, Refusal
from dy2st.ir.arrays import cast
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.logic import testable
from dy2st.runtime.objects.lookups import python_method
from dy2st.runtime.statements.exceptions import on_each_path
from dy2st.runtime.statements.frames import run_block
from dy2st.staging.branches import branch
from dy2st.staging.exits import Block, Jump
from dy2st.staging.regions import entering
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import Snapshot
from dy2st.state.provenance import describe, library_of
from dy2st.values import operations
from dy2st.values.protocol import StandIn

_STATELESS = (contextlib.nullcontext, contextlib.suppress)
_FROM_GENERATOR = contextlib._GeneratorContextManager


def with_(context: Any, body: Callable[[Any], Jump | None]) -> Jump | None:
    trace = current()
    if trace is None:
        with context as value:
            return body(value)
        return None
    if isinstance(context, StandIn):
        context = probes.example(trace, context)  # For Python's own error.
    generator = context.gen if isinstance(context, _FROM_GENERATOR) else None
    if generator and is_rewritten(generator.gi_code):  # type: ignore[attr-defined]
        return _with_generator(trace, context, body)
    if adapter_for(context) or isinstance(context, _STATELESS):
        proxy = manager(context)
        value = proxy.__enter__()
        return _run(trace, body, value, lambda: proxy)
    return _with_library(trace, context, body)


def _run(trace: Trace, body: Any, value: Any, next_manager: Callable[[], Any]) -> Jump | None:
    def finish(outcome: Block) -> Jump | None:
        proxy = next_manager()
        try:
            jump = outcome()
        except BaseException as error:
            trace.errors.as_jump(error)
            raised = error
            answer = proxy.leave(type(error), error, error.__traceback__)

            def reraise() -> None:
                raise raised

            swallows = operations.truth(answer)
            if isinstance(swallows, bool):
                return None if swallows else reraise()  # type: ignore[func-returns-value]
            return branch(trace, swallows, lambda: None, reraise)
        proxy.leave(None, None, None)
        return jump

    return on_each_path(trace, lambda: run_block(trace, body, value), finish, lambda _: True)


def _with_library(trace: Trace, context: Any, body: Any) -> Jump | None:
    """A manager with hidden state is left once. JAX's only scope settings, so that is enough."""
    start = trace.journal.now()
    owner = context.func if isinstance(context, _FROM_GENERATOR) else context
    if trace.shadows.is_outside(context) and not library_of(owner).is_steady:
        raise Refusal(Reason.IMPURE_CALL, f"entering {describe(context)}")
    with context as value:
        try:
            return run_block(trace, body, tracking.adopt(trace, value))
        finally:
            if trace.parked_since(start) and not library_of(owner).is_steady:
                raise Refusal(Reason.UNSUPPORTED, f"leaving {describe(context)} on only some paths")
    return None


def _with_generator(trace: Trace, context: Any, body: Any) -> Jump | None:
    """A generator can be resumed only once, so each further path gets a fresh, silent replay."""
    journal, recipe = trace.journal, (context.func, context.args, context.kwds)
    before = Snapshot(journal.now())
    journal.snapshots.append(before)
    unused = [manager(context)]
    value = unused[0].__enter__()

    def next_manager() -> Any:
        if unused:
            return unused.pop()
        if adapter_for(value) and not 0 <= journal.birth(value) < before.time:
            raise Refusal(Reason.UNSUPPORTED, "leaving this context manager on only some paths")
        with entering(trace, lambda: cast(False, bool, weak=False)) as region:
            for obj, contents in list(before.saved.values()):
                journal.protect(obj)
                journal.restore(obj, contents)
            replay = manager(_FROM_GENERATOR(*recipe))
            replay.__enter__()
            for obj, contents in region.start.saved.values():
                journal.restore(obj, contents)
        return replay

    try:
        return _run(trace, body, value, next_manager)
    finally:
        journal.snapshots.remove(before)


class _Manager:
    """Calls a context manager's two methods as converted code would."""

    def __init__(self, trace: Trace, context: Any) -> None:
        self.trace, self.context = trace, context
        if not all(hasattr(type(context), name) for name in ("__enter__", "__exit__")):
            with context:
                pass

    def _call(self, name: str, *args: Any) -> Any:
        if not adapter_for(self.context):
            if self.trace.shadows.is_outside(self.context):
                raise Refusal(Reason.IMPURE_CALL, f"entering {describe(self.context)}")
            return getattr(self.context, name)(*args)
        method = python_method(self.trace, self.context, name)
        return operations.call(method, args, {})

    def __enter__(self) -> Any:
        return self._call("__enter__")

    def leave(self, *details: Any) -> Any:
        return self._call("__exit__", *details)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        if isinstance(error, Escape) and adapter_for(self.context):
            return False
        return testable(self.leave(kind, error, traceback))


def manager(context: Any) -> Any:
    """The operand of a `with` that Python itself runs."""
    trace = current()
    return _Manager(trace, context) if trace else context
