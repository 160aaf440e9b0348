"""`if`, and sequences of statements that a jump may cut short."""

import functools
from typing import Any

from dy2st.runtime.statements import frames
from dy2st.staging.branches import branch, land, run_steps
from dy2st.staging.exits import RETURN, Block, Jump
from dy2st.staging.trace import current
from dy2st.values import operations


def if_(
    test: Any, then: Block | None, orelse: Block | None = None, dead: tuple[str, ...] = ()
) -> Jump | None:
    trace = current()
    test = operations.truth(test)
    if trace is None:
        block = then if test else orelse
        return block() if block else None
    if isinstance(test, bool):
        trace.note("branch left in Python: its condition is a Python value")
        return frames.run_block(trace, then if test else orelse)
    trace.note("branch staged as cond: its condition is not known while compiling")
    arms = [functools.partial(frames.run_block, trace, block) for block in (then, orelse)]
    return branch(
        trace, test, arms[0], arms[1], frames.cell_ids(frames.cells_named([then, orelse]), dead)
    )


def sequence(*steps: Block) -> Jump | None:
    trace = current()
    if trace is None:
        for step in steps:
            if jump := step():
                return jump
        return None
    return run_steps(trace, (functools.partial(frames.run_block, trace, step) for step in steps))


def body(*steps: Block) -> Any:
    """The rest of a function, from its first statement that may return."""
    trace = current()
    if trace is None:
        jump = sequence(*steps)
    else:
        jump = land(trace, lambda: sequence(*steps), RETURN, since=trace.calls.frames[-1].born)
    return jump.value if jump else None
