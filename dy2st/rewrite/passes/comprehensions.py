"""Turns a comprehension into a function with a loop, which can then be rolled or staged.

That holds for a list comprehension, and for a generator that a built-in function uses up at once.
"""

import functools
from collections.abc import Callable

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at, constant, load

Template = tuple[list[Node], Node, Node]
"""The statements before the loop, the one for each item, and the result."""


def _listing(item: Node) -> Template:
    start = nodes.assign(nodes.store("@result"), gast.List([], gast.Load()))
    append = gast.Attribute(load("@result"), "append", gast.Load())
    return [start], gast.Expr(gast.Call(append, [item], [])), load("@result")


def _folding(operator: type, neutral: int, item: Node) -> Template:
    def total(context: type) -> Node:  # An item, as a generated name cannot be carried.
        return gast.Subscript(load("@total"), constant(0), context())

    starts = [gast.Starred(load("@more"), gast.Load()), constant(neutral)]
    start = nodes.assign(nodes.store("@total"), gast.List(starts, gast.Load()))
    step = nodes.assign(total(gast.Store), gast.BinOp(total(gast.Load), operator(), item))
    return [start], step, total(gast.Load)


def _any(item: Node) -> Template:
    return [], gast.If(item, [at(item, gast.Return(constant(True)))], []), constant(False)


def _all(item: Node) -> Template:
    leave = at(item, gast.Return(constant(False)))
    return [], gast.If(gast.UnaryOp(gast.Not(), item), [leave], []), constant(True)


def _first(item: Node) -> Template:
    return [], gast.Return(item), nodes.runtime_call("exhausted", load("@more"))


_CONSUMERS: dict[str, Callable[[Node], Template]] = {
    "sum": functools.partial(_folding, gast.Add, 0),
    "prod": functools.partial(_folding, gast.Mult, 1),
    "any": _any,
    "all": _all,
    "next": _first,
    **dict.fromkeys(("list", "tuple", "sorted", "min", "max"), _listing),
}


def _takes_the_rest(name: str, call: Node) -> bool:
    """Whether the loop means the same with the call's other arguments."""
    if any(isinstance(argument, gast.Starred) for argument in call.args):
        return False
    if name not in ("sorted", "min", "max"):
        return not call.keywords and len(call.args) <= 1 + (name in ("sum", "next"))
    # `min` and `max` call their key between the items, so only one of the two may have effects.
    keys = [keyword.value for keyword in call.keywords if keyword.arg != "default"]
    is_inert = all(map(_reads_only_its_item, keys))
    parts = [call.args[0].elt, *(test for clause in call.args[0].generators for test in clause.ifs)]
    return not call.args[1:] and (name == "sorted" or is_inert or not any(map(_has_call, parts)))


def _reads_only_its_item(key: Node) -> bool:
    names = {node.id for node in gast.walk(key) if isinstance(node, gast.Name)}
    return isinstance(key, gast.Lambda) and not _has_call(key) and len(names) == 1


def _has_call(node: Node) -> bool:
    return any(isinstance(inner, gast.Call) for inner in gast.walk(node))


class Comprehensions(scopes.ScopeTransformer):
    """Defines each such function just before the statement that holds the comprehension."""

    needs = (gast.ListComp, gast.GeneratorExp)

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

    def _as_loop(self, node: Node, role: str, template: Callable[[Node], Template]) -> Node:
        """Define the function, which takes the first iterable, and return its name."""
        start, step, result = template(node.elt)
        body = at(node.elt, step)
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = at(condition, gast.If(condition, [body], []))
            items = load("@items") if clause is node.generators[0] else clause.iter
            body = at(clause.target, gast.For(clause.target, items, [body], [], None))
        name = nodes.generated_name(role, node)
        names = ["@items"] if isinstance(node, gast.ListComp) else ["@items", "@more"]
        function = at(node, nodes.function(name, names, [*start, body, gast.Return(result)]))
        Comprehensions(function).run()
        self.hoisted.append(function)
        return load(name)

    def visit_ListComp(self, node: Node) -> Node:
        if scopes.suspends([node]):
            return node
        loop = self._as_loop(node, "list", _listing)
        return at(node, gast.Call(loop, [self.visit(node.generators[0].iter)], []))

    def visit_Call(self, node: Node) -> Node:
        name = "prod" if getattr(node.func, "attr", "") == "prod" else getattr(node.func, "id", "")
        generator = node.args[0] if node.args else None
        is_consumed = name in _CONSUMERS and isinstance(generator, gast.GeneratorExp)
        if not is_consumed or not _takes_the_rest(name, node) or scopes.suspends([node]):
            return self.generic_visit(node)
        first = node.args[0].generators[0]
        items, first.iter = self.visit(first.iter), load("@items")
        loop = self._as_loop(nodes.duplicate(generator), name, _CONSUMERS[name])
        lazy = gast.Lambda(nodes.parameters(["@items"]), generator)
        lazy.is_block = True
        facts = constant(name), constant(any(clause.ifs for clause in node.args[0].generators))
        call = nodes.runtime_call("consume", node.func, *facts, items, lazy, loop)
        call.args += self.visit_all(node.args[1:])
        call.keywords = self.visit_all(node.keywords)
        return at(node, call)

    def visit_Lambda(self, node: Node) -> Node:
        """A lambda has no place for a definition, so it calls a function that has."""
        node, inside = self.generic_visit(node), list(gast.walk(node.body))
        has_loop = any(isinstance(part, gast.ListComp | gast.GeneratorExp) for part in inside)
        uses_frame = scopes.inspects_its_frame(node) or scopes.suspends([node.body])
        uses_frame |= scopes.has_walrus([node.body])
        if not has_loop or uses_frame or any(getattr(part, "id", "") == "super" for part in inside):
            return node
        name, names = nodes.generated_name("lambda", node), list(scopes.parameter_names(node))
        function = at(node, nodes.function(name, names, [at(node.body, gast.Return(node.body))]))
        Comprehensions(function).run()
        self.hoisted.append(function)
        node.body = at(node.body, gast.Call(load(name), [*map(load, names)], []))
        return node

    def visit_GeneratorExp(self, node: Node) -> Node:
        """What is nested in here may use its variables, so it cannot be hoisted."""
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp
