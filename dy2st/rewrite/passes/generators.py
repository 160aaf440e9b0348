"""Gives a generator with a loop a second form, which calls a function in place of each `yield`.

    for batch in batches(data):         def batches(emit, left, data):
        train(batch)                        for start in range(0, len(data), 32):
                                                if emit(data[start : start + 32]):
                                                    return left()

A `for` statement can then hand its body in, and the generator's own loop can be rolled. If the body
breaks or returns, `emit` is true and `left` says how.
"""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at, load

_EMIT, _LEFT, _NAME = "@emit", "@left", "@emitting"


def _is_yield(node: Node) -> bool:
    return isinstance(node, gast.Expr) and isinstance(node.value, gast.Yield)


def _yields_plainly(block: list[Node]) -> bool:
    """Whether each `yield` is a statement that no handler or manager is around."""
    for statement in block:
        if _is_yield(statement):
            heads, blocks = [*filter(None, [statement.value.value])], []
        elif isinstance(statement, gast.If | gast.While | gast.For):
            is_for = isinstance(statement, gast.For)
            heads = [statement.target, statement.iter] if is_for else [statement.test]
            blocks = [statement.body, statement.orelse]
        else:
            heads, blocks = [statement], []
        if scopes.suspends(heads) or not all(map(_yields_plainly, blocks)):
            return False
    return True


class _Emitting(scopes.ScopeTransformer):
    """Turns each `yield` into a call."""

    def visit_Expr(self, node: Node) -> Node:
        if not _is_yield(node):
            return node
        emit = at(node, gast.Call(load(_EMIT), [node.value.value or nodes.constant(None)], []))
        leave = at(node, gast.Return(gast.Call(load(_LEFT), [], [])))
        return at(node, gast.If(emit, [leave], []))

    def visit_Return(self, node: Node) -> list[Node]:
        """A `for` statement drops the generator's own result."""
        computing = [at(node, gast.Expr(node.value))] if node.value else []
        return [*computing, at(node, gast.Return(None))]


class Generators(scopes.ScopeTransformer):
    """Asked for its second form, the generator yields that with its own arguments."""

    needs = (gast.Yield, gast.YieldFrom)

    def run(self) -> None:
        function = self.function
        if type(function) is not gast.FunctionDef or not scopes.suspends(function.body):
            return
        inside = list(scopes.walk_scope(function.body))
        loops = [node for node in inside if isinstance(node, gast.For | gast.While)]
        uses_class = any(getattr(node, "id", "") == "super" for node in inside)
        if uses_class or not scopes.suspends(loops) or not _yields_plainly(function.body):
            return
        start, names = (
            int(gast.get_docstring(function) is not None),
            scopes.parameter_names(function),
        )
        form = nodes.function(_NAME, [_EMIT, _LEFT, *names], nodes.duplicate(function.body[start:]))
        _Emitting(form).run()
        answer = gast.Expr(gast.Yield(nodes.tuple_of(map(load, [_NAME, *names]))))
        end = gast.Expr(nodes.runtime_call("has_emitted"))
        offer = gast.If(nodes.runtime_call("wants_to_emit"), [form, answer, end], [])
        function.body.insert(start, at(function.body[start], offer))
        at(offer, form)
