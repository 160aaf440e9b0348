"""Moves what follows `if test: return` into its `else`, which makes one `cond` out of two."""

import gast

from dy2st.rewrite import scopes
from dy2st.rewrite.nodes import Node

_MAX_DEPTH = 12  # A long run of guard clauses stays flat, to spare Python's stack.


class GuardClauses(scopes.ScopeTransformer):
    """Moves what follows an `if` that always jumps into its `else`."""

    def run(self) -> None:
        if not isinstance(self.function, gast.Lambda):
            _nest(self.function.body, depth=0)


def _nest(block: list[Node], depth: int) -> None:
    for index, statement in enumerate(block):
        if isinstance(statement, gast.If) and depth < _MAX_DEPTH:
            arms = (statement.body, statement.orelse)
            open_arms = [arm for arm in arms if not (arm and isinstance(arm[-1], scopes.JUMPS))]
            if len(open_arms) == 1:
                open_arms[0] += block[index + 1 :]
                del block[index + 1 :]
        for inner in scopes.blocks_of(statement):
            _nest(inner, depth + 1)
