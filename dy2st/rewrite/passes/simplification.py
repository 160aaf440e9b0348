"""Restates what depends on its frame, so that any statement can move into a nested function."""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at


class WithoutDeclarations(scopes.ScopeTransformer):
    """Drops `global`, `nonlocal` and annotations, which only work in the function's own frame."""

    def visit_Global(self, node: Node) -> Node:
        return at(node, gast.Pass())

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: Node) -> Node:
        """A nonlocal name cannot be annotated, and a function never evaluates the annotation."""
        self.generic_visit(node)
        if node.value:
            return gast.copy_location(nodes.assign(node.target, node.value), node)
        return at(node, gast.Pass()) if isinstance(node.target, gast.Name) else node


class Simplification(WithoutDeclarations):
    """Makes statements independent of the frame that they run in."""

    def run(self) -> None:
        function = self.function
        scopes.local_names(function)
        kinds = (gast.Global, gast.Nonlocal)
        declared = [(kind, sorted(scopes.declared_names(function, kind))) for kind in kinds]
        super().run()
        if not isinstance(function, gast.Lambda):
            start = int(gast.get_docstring(function) is not None)
            function.body[start:start] = [kind(names) for kind, names in declared if names]

    def visit_Assert(self, node: Node) -> Node:
        if not __debug__:
            return at(node, gast.Pass())
        self.generic_visit(node)
        error = gast.Call(nodes.runtime("AssertionError"), [node.msg] if node.msg else [], [])
        return at(node, gast.If(node.test, [gast.Pass()], [at(node, gast.Raise(error, None))]))

    def visit_Call(self, node: Node) -> Node:
        self.generic_visit(node)
        positional = [*self.function.args.posonlyargs, *self.function.args.args]
        is_super = isinstance(node.func, gast.Name) and node.func.id == "super"
        if not (is_super and positional) or node.args or node.keywords:
            return node
        cells = [nodes.thunk(nodes.load(name)) for name in ("__class__", positional[0].id)]
        return at(node, nodes.runtime_call("super_", node.func, *cells))

    def visit_NamedExpr(self, node: Node) -> Node:
        self.generic_visit(node)
        if isinstance(self.function, gast.Lambda):
            return node
        target = nodes.thunk(nodes.load(node.target.id))
        return at(node, nodes.runtime_call("assign", target, node.value))
