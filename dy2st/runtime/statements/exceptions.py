"""`raise` and `try`. A handler or a `finally` block is traced for each path that gets there."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dy2st.runtime.objects import probes, variables
from dy2st.runtime.statements.frames import run_block
from dy2st.staging.branches import land, meet, split, unless_exited
from dy2st.staging.exits import NORMAL, Block, Exit, Jump, Raised, Restart
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.plain import UNBOUND, Marker
from dy2st.values.protocol import StandIn


def exception(value: Any) -> Any:
    """The operand of `raise` or of its `from`."""
    trace = current()
    if trace and isinstance(value, Choice):
        split(trace, value, _throw)
    if trace and isinstance(value, StandIn):
        return probes.example(trace, value)  # For Python's own error.
    if trace and isinstance(value, type) and issubclass(value, BaseException):
        value = operations.call(value, (), {})
    if trace:
        trace.errors.intended[id(value)] = value
        trace.errors.tracebacks.pop(id(value), None)
    return value


def _throw(value: Any) -> None:
    raise exception(value)


@dataclass
class Handler:
    """One `except` clause: its block, what it catches, and the name that it binds."""

    block: Block
    kind: Callable[[], Any] | None = None
    target: variables.Thunk | None = None

    def catches(self, error: BaseException) -> bool:
        kinds = self.kind() if self.kind else BaseException
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        return any(kind in type(error).__mro__ for kind in kinds)

    def run(self, trace: Trace | None, error: BaseException) -> Jump | None:
        if self.target:
            variables.assign(self.target, error)
        try:
            return run_block(trace, self.block) if trace else self.block()
        finally:
            if self.target:
                variables.assign(self.target, None)
                variables.assign(self.target, UNBOUND)


def try_(
    body: Block, *handlers: Handler, orelse: Block | None = None, final: Block | None = None
) -> Jump | None:
    trace = current()
    if final:
        inner = (lambda: try_(body, *handlers, orelse=orelse)) if handlers else None
        return _try_finally(trace, inner, body, final)
    start = trace.journal.now() if trace else 0

    def finish(outcome: Block) -> Jump | None:
        try:
            jump = outcome()
        except BaseException as error:
            if trace:
                trace.errors.as_jump(error)
            for handler in handlers:
                if handler.catches(error):
                    return handler.run(trace, error)
            raise
        if jump or not orelse:
            return jump
        return unless_exited(trace, start, lambda: run_block(trace, orelse)) if trace else orelse()

    def is_caught(exit: Exit) -> bool:
        return isinstance(exit.kind, Raised) and any(h.catches(exit.value) for h in handlers)

    if trace is None:
        return finish(body)
    return on_each_path(trace, lambda: run_block(trace, body), finish, is_caught)


def _try_finally(
    trace: Trace | None, inner: Block | None, body: Block, final: Block
) -> Jump | None:
    def finish(outcome: Block) -> Jump | None:
        try:
            jump = outcome()
        except BaseException as error:
            if trace:
                trace.errors.as_jump(error)
            if override := run_block(trace, final) if trace else final():
                return override
            raise
        return (run_block(trace, final) if trace else final()) or jump

    if trace is None:
        return finish(inner or body)
    return on_each_path(trace, inner or (lambda: run_block(trace, body)), finish, lambda _: True)


def on_each_path(
    trace: Trace,
    body: Block,
    finish: Callable[[Block], Jump | None],
    wants: Callable[[Exit], bool],
) -> Jump | None:
    """Run `body`, then `finish` along the path being traced and each wanted one that was parked.

    `finish` is given a block that ends as `body` did on that path.
    """
    start, done = trace.journal.now(), Marker("DONE")
    trace.errors.handlers += 1
    try:
        first = trace.capture(body)
    finally:
        trace.errors.handlers -= 1
    groups: dict[Hashable, list[Exit]] = {}
    for exit in trace.parked_since(start):
        if not isinstance(exit.value, Restart) and wants(exit):
            groups.setdefault(exit.kind, []).append(exit)

    def finish_first() -> Jump | None:
        return finish(lambda: trace.resume(first.kind, first.value))

    if not groups:
        return finish_first()
    trace.note("cleanup or handler staged for each path that an array may take")

    def finish_all() -> Jump | None:
        last = trace.capture(finish_first)
        for kind, group in groups.items():
            last.kind = done if last.kind is NORMAL else last.kind
            met = meet(trace, group, last, False, start, ())
            outcome = functools.partial(trace.resume, kind, met.value if met else None)
            last = trace.capture(functools.partial(finish, outcome))
        return trace.resume(last.kind, last.value)

    trace.errors.speculating += 1
    try:
        return land(trace, finish_all, done, since=start)
    finally:
        trace.errors.speculating -= 1
