"""Spells `__name` as the compiler does inside a class, as the function is compiled outside it."""

import gast

from dy2st.rewrite.nodes import Node
from dy2st.rewrite.scopes import DEFINITIONS


def mangle_private_names(root: Node, class_name: str | None) -> None:
    pending = [(root, class_name)]
    for node, owner in pending:
        if owner and owner.strip("_"):
            _mangle(node, "_" + owner.lstrip("_"))
        for child in gast.iter_child_nodes(node):
            in_class = isinstance(node, gast.ClassDef) and isinstance(child, gast.stmt)
            pending.append((child, node.name if in_class else owner))


def _mangle(node: Node, prefix: str) -> None:
    def spelled(name: str | None) -> str | None:
        is_private = name and name.startswith("__") and not name.endswith("__")
        return f"{prefix}{name}" if is_private else name

    if isinstance(node, gast.Name):
        node.id = spelled(node.id)
    elif isinstance(node, gast.Attribute):
        node.attr = spelled(node.attr)
    elif isinstance(node, gast.Global | gast.Nonlocal):
        node.names = [spelled(name) for name in node.names]
    elif isinstance(node, (*DEFINITIONS, gast.ClassDef, gast.MatchAs, gast.MatchStar)):
        node.name = spelled(node.name)
    elif isinstance(node, gast.alias):
        node.asname = spelled(node.asname)
