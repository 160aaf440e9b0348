"""Which variables no longer matter after a branch or a loop.

A dead variable need not be merged or carried. The analysis errs towards live: a name that a
closure mentions, or that an exception handler might read, is live, but for one case below.
"""

from dataclasses import dataclass, replace

import gast

from dy2st.rewrite import scopes
from dy2st.rewrite.nodes import Node

Names = frozenset[str]


@dataclass(frozen=True)
class _Context:
    """The variables that are analysed, and which of them are live where each jump lands."""

    candidates: Names
    record: bool = True
    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_raise: Names = frozenset()


def mark_dead_names(function: Node) -> None:
    """On each `if` and loop, set `dead`: the names it assigns that nothing reads afterwards.

    A loop's assigned names are also split into `carried` between trips, and `scratch`. Each
    statement gets `live_before` and `live_after`, which count only for the function's `uncaptured`.
    """
    nested = filter(scopes.opens_scope, scopes.walk_scope(function.body))
    captured = {n.id for scope in nested for n in gast.walk(scope) if isinstance(n, gast.Name)}
    for node in scopes.walk_scope(function.body):
        if isinstance(node, gast.GeneratorExp):
            captured |= _reads(node)
    function.uncaptured = candidates = frozenset(scopes.local_names(function) - captured)
    _live_before_all(function.body, frozenset(), _Context(candidates))


def _reads(*nodes: Node) -> Names:
    found = set()
    for node in scopes.walk_scope(nodes):
        if isinstance(node, gast.Name) and not isinstance(node.ctx, gast.Store):
            found.add(node.id)
        elif isinstance(node, gast.AugAssign) and isinstance(node.target, gast.Name):
            found.add(node.target.id)
    return frozenset(found)


def _live_before_all(block: list[Node], live: Names, context: _Context) -> Names:
    for statement in reversed(block):
        after = live | context.on_raise
        live = _live_before(statement, after, context)
        if context.record:
            statement.live_before = live | context.on_raise
            statement.live_after = after | context.on_break | context.on_continue
    return live | context.on_raise


def _live_before(statement: Node, after: Names, context: _Context) -> Names:
    if isinstance(statement, gast.Break):
        return context.on_break
    if isinstance(statement, gast.Continue):
        return context.on_continue
    if isinstance(statement, gast.Return | gast.Raise):
        return _reads(statement)
    if isinstance(statement, gast.Assign):
        return (after - scopes.bound_names(statement.targets)) | _reads(statement)
    if isinstance(statement, gast.If):
        if context.record:
            statement.dead = _dead(statement, after, context)
        then = _live_before_all(statement.body, after, context)
        return then | _live_before_all(statement.orelse, after, context) | _reads(statement.test)
    if isinstance(statement, scopes.LOOPS):
        return _live_before_loop(statement, after, context)
    blocks = scopes.blocks_of(statement)
    if not blocks:
        return after | _reads(statement)
    # In `try` and `with`, control may move on from anywhere, so no assignment is certain.
    live = after | _reads(statement) | context.on_break | context.on_continue
    for block in blocks:
        _live_before_all(block, live, replace(context, on_raise=live))
    return live


def _live_before_loop(loop: Node, after: Names, context: _Context) -> Names:
    is_while = isinstance(loop, gast.While)
    header = _reads(loop.test if is_while else loop.target)
    finished = _live_before_all(loop.orelse, after, context)

    def at_trip_start(next_trip: Names, record: bool) -> Names:
        inner = replace(context, record=record, on_break=after, on_continue=next_trip)
        live = _live_before_all(loop.body, next_trip, inner)
        return live if is_while else (live - scopes.bound_names([loop.target])) | header

    # A trip can only make its own reads live, so one pass reaches the fixed point.
    start = at_trip_start(header | finished, record=False) | context.on_raise
    if context.record:
        at_trip_start(start | header | finished, record=True)
        loop.dead = _dead(loop, after | finished, context)
        assigned = scopes.bound_names([*loop.body, *([] if is_while else [loop.target])])
        loop.scratch = sorted(assigned & (context.candidates | _index_of(loop)) - start)
        loop.carried = sorted(assigned.difference(loop.scratch))
    return start | header | finished | (frozenset() if is_while else _reads(loop.iter))


def _index_of(loop: Node) -> Names:
    """Between two trips over a `range` nothing runs, so not even a closure reads the old index."""
    match loop:
        case gast.For(target=gast.Name(id=name), iter=gast.Call(func=gast.Name(id="range"))):
            return frozenset([name])
    return frozenset()


def _dead(statement: Node, after: Names, context: _Context) -> list[str]:
    jumps = scopes.escaping_jumps(statement)
    if gast.Break in jumps:
        after |= context.on_break
    if gast.Continue in jumps:
        after |= context.on_continue
    return sorted(scopes.bound_names([statement]) & context.candidates - after)
