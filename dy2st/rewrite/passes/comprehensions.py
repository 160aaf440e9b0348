"""Turns a list comprehension into a function with a loop, which can then be rolled or staged."""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at


class ListComprehensions(scopes.ScopeTransformer):
    def run(self) -> None:
        self.hoisted: list[Node] = []
        if not isinstance(self.function, gast.Lambda):
            super().run()

    def visit(self, node: Node) -> Node:
        if not isinstance(node, gast.stmt):
            return super().visit(node)
        outer, self.hoisted = self.hoisted, []
        node = super().visit(node)
        definitions, self.hoisted = self.hoisted, outer
        return [*definitions, node]

    def visit_ListComp(self, node: Node) -> Node:
        if scopes.suspends([node]):
            return node
        result = nodes.load("@result")
        append = gast.Attribute(result, "append", gast.Load())
        body = at(node.elt, gast.Expr(gast.Call(append, [node.elt], [])))
        first = node.generators[0]
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = at(condition, gast.If(condition, [body], []))
            items = nodes.load("@items") if clause is first else clause.iter
            body = at(clause.target, gast.For(clause.target, items, [body], [], None))
        start = nodes.assign(nodes.store("@result"), gast.List([], gast.Load()))
        name = nodes.generated_name("list", node)
        function = at(node, nodes.function(name, ["@items"], [start, body, gast.Return(result)]))
        ListComprehensions(function).run()
        self.hoisted.append(function)
        return at(node, gast.Call(nodes.load(name), [self.visit(first.iter)], []))

    def visit_GeneratorExp(self, node: Node) -> Node:
        """What is nested in here may use its variables, so it cannot be hoisted."""
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp
