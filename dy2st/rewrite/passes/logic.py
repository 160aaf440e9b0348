"""Turns expressions that evaluate only some of their operands into calls on thunks."""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at, runtime_call, thunk

COMPARISONS = {
    gast.Eq: "==",
    gast.NotEq: "!=",
    gast.Lt: "<",
    gast.LtE: "<=",
    gast.Gt: ">",
    gast.GtE: ">=",
    gast.Is: "is",
    gast.IsNot: "is not",
    gast.In: "in",
    gast.NotIn: "not in",
}


class Logic(scopes.ScopeTransformer):
    """Turns `and`, `or`, `not`, chained comparisons and `a if c else b` into calls."""

    def _can_delay(self, node: Node) -> bool:
        return not scopes.suspends([node]) and not scopes.has_walrus([node])

    def _test(self, node: Node) -> Node:
        """Where only truth matters, operands of `and` and `or` need not have a common type."""
        if isinstance(node, gast.BoolOp) and self._can_delay(node):
            name = "both" if isinstance(node.op, gast.And) else "either"
            return at(node, runtime_call(name, *(thunk(self._test(v)) for v in node.values)))
        return self.visit(node)

    def visit_If(self, node: Node) -> Node:
        node.test = self._test(node.test)
        node.body, node.orelse = self.visit_all(node.body), self.visit_all(node.orelse)
        return node

    visit_While = visit_If

    def visit_IfExp(self, node: Node) -> Node:
        if not self._can_delay(node):
            return self.generic_visit(node)
        arms = [thunk(self.visit(arm)) for arm in (node.body, node.orelse)]
        return at(node, runtime_call("choose", self._test(node.test), *arms))

    def visit_BoolOp(self, node: Node) -> Node:
        if not self._can_delay(node):
            return self.generic_visit(node)
        name = "and_" if isinstance(node.op, gast.And) else "or_"
        return at(node, runtime_call(name, *(thunk(self.visit(v)) for v in node.values)))

    def visit_UnaryOp(self, node: Node) -> Node:
        if isinstance(node.op, gast.Not):
            return at(node, runtime_call("not_", self._test(node.operand)))
        return self.generic_visit(node)

    def visit_Compare(self, node: Node) -> Node:
        self.generic_visit(node)
        if len(node.ops) == 1 or not self._can_delay(node):
            return node
        links = [
            nodes.tuple_of([nodes.constant(COMPARISONS[type(op)]), thunk(operand)])
            for op, operand in zip(node.ops, node.comparators, strict=True)
        ]
        return at(node, runtime_call("chain", node.left, *links))
