"""Turns `match` into an `if` chain over patterns that the runtime interprets."""

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at, constant, runtime_call, thunk, tuple_of


class Matching(scopes.ScopeTransformer):
    """Turns a `match` into a chain of `if`, with its patterns as objects."""

    needs = (gast.Match,)

    def visit_Match(self, node: Node) -> list[Node]:
        self.generic_visit(node)
        subject = nodes.generated_name("subject", node)
        chain: list[Node] = []
        for case in reversed(node.cases):
            if _is_wildcard(case.pattern) and not case.guard:
                chain = case.body
                continue
            test = runtime_call("matches", nodes.load(subject), _describe(case.pattern))
            if case.guard:
                test = gast.BoolOp(gast.And(), [test, case.guard])
            chain = [at(case.pattern, gast.If(at(case.pattern, test), case.body, chain))]
        return [at(node, nodes.assign(nodes.store(subject), node.subject)), *chain]


def _is_wildcard(pattern: Node) -> bool:
    return isinstance(pattern, gast.MatchAs) and not pattern.pattern and not pattern.name


def _target(name: str | None) -> Node:
    return thunk(nodes.load(name)) if name else constant(None)


def _describe(pattern: Node) -> Node:
    def each(patterns: list[Node]) -> Node:
        return tuple_of(map(_describe, patterns))

    if isinstance(pattern, gast.MatchValue):
        return runtime_call("Equal", thunk(pattern.value))
    if isinstance(pattern, gast.MatchSingleton):
        return runtime_call("Identical", constant(pattern.value))
    if isinstance(pattern, gast.MatchOr):
        return runtime_call("AnyOf", each(pattern.patterns))
    if isinstance(pattern, gast.MatchStar):
        return runtime_call("Star", _target(pattern.name))
    if isinstance(pattern, gast.MatchAs):
        inner = [_describe(pattern.pattern)] if pattern.pattern else []
        return runtime_call("AsName", _target(pattern.name), *inner)
    if isinstance(pattern, gast.MatchSequence):
        return runtime_call("Items", each(pattern.patterns))
    if isinstance(pattern, gast.MatchMapping):
        keys = thunk(tuple_of(pattern.keys))
        return runtime_call("Keys", keys, each(pattern.patterns), _target(pattern.rest))
    names = constant(tuple(pattern.kwd_attrs))
    inner = each([*pattern.patterns, *pattern.kwd_patterns])
    return runtime_call("Instance", thunk(pattern.cls), inner, names)
