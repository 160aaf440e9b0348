"""Builders for the nodes that passes generate.

Generated names start with "@", which no identifier can, so they never collide with the user's.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import gast

Node = Any  # gast makes its classes at import time, so a type checker cannot see them.

RUNTIME = "@dy2st"


def is_generated(identifier: str) -> bool:
    return identifier.startswith("@")


def generated_name(role: str, origin: Node) -> str:
    return f"@{role}_{origin.lineno}_{origin.col_offset}"


def load(identifier: str) -> Node:
    return gast.Name(identifier, gast.Load(), None, None)


def store(identifier: str) -> Node:
    return gast.Name(identifier, gast.Store(), None, None)


def constant(value: object) -> Node:
    return gast.Constant(value, None)


def tuple_of(items: Iterable[Node]) -> Node:
    return gast.Tuple(list(items), gast.Load())


def assign(target: Node, value: Node) -> Node:
    return gast.Assign([target], value, None)


def runtime(name: str) -> Node:
    return gast.Attribute(load(RUNTIME), name, gast.Load())


def runtime_call(name: str, /, *arguments: Node, **keywords: Node | None) -> Node:
    given = [gast.keyword(key, value) for key, value in keywords.items() if value is not None]
    return gast.Call(runtime(name), list(arguments), given)


def parameters(names: Sequence[str] = ()) -> Node:
    plain = [gast.Name(name, gast.Param(), None, None) for name in names]
    return gast.arguments(plain, [], None, [], [], None, [])


def function(name: str, names: Sequence[str], body: list[Node]) -> Node:
    return gast.FunctionDef(name, parameters(names), body, [], None, None, [])


def thunk(expression: Node) -> Node:
    """Delay an expression. Unlike a user's lambda, a thunk belongs to the scope around it."""
    node = gast.Lambda(parameters(), expression)
    node.is_block = True
    return at(expression, node)


def is_block(node: Node) -> bool:
    return bool(getattr(node, "is_block", False))


def at(origin: Node, node: Node) -> Node:
    """Place `node` on the first line of `origin`, which is what tracebacks then show."""
    if not getattr(origin, "lineno", None):
        return node  # `fill_positions` gives it its parent's.
    node.lineno = node.end_lineno = origin.lineno
    node.col_offset = origin.col_offset
    one_line = origin.lineno == origin.end_lineno
    node.end_col_offset = origin.end_col_offset if one_line else origin.col_offset
    return node


def children(node: Node) -> list[Node]:
    """A quicker `gast.iter_child_nodes`, which leaves out contexts and operators."""
    found = []
    for name in node._fields:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, gast.AST)]
        elif isinstance(value, gast.AST) and name not in ("ctx", "op"):
            found.append(value)
    return found


def walk(root: Node) -> list[Node]:
    found = [root]
    for node in found:
        found += children(node)
    return found


def duplicate(node: Any) -> Any:
    """A deep copy, with the positions and with what passes have noted on the nodes."""
    if isinstance(node, list):
        return [duplicate(item) for item in node]
    if not isinstance(node, gast.AST):
        return node
    copy = type(node)(*(duplicate(getattr(node, name, None)) for name in node._fields))
    vars(copy).update({key: value for key, value in vars(node).items() if key not in node._fields})
    return copy


def fill_positions(root: Node) -> None:
    pending = [(root, root)]
    for node, origin in pending:
        if "lineno" in node._attributes:
            origin = node if getattr(node, "lineno", None) else at(origin, node)
        pending += [(child, origin) for child in children(node)]
