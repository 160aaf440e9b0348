"""Marks each `return f(...)` whose `f` has the function's own name, as it may become a loop."""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node


class TailCalls(scopes.ScopeTransformer):
    """Whether `f` is the function itself is known only when it runs."""

    needs = (gast.Call,)

    def visit_Return(self, node: Node) -> Node:
        self._mark(node.value)
        return node

    def _mark(self, value: Node) -> None:
        if isinstance(value, gast.IfExp):
            self._mark(value.body)
            self._mark(value.orelse)
        elif isinstance(value, gast.Call) and not scopes.suspends(self.function.body):
            name = getattr(value.func, "id", None) or getattr(value.func, "attr", None)
            if name == self.function.name:
                value.func = nodes.runtime_call("in_tail", value.func)
