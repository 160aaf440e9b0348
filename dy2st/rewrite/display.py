"""Rewritten code as text, for people to read. This text is never executed."""

import ast
from types import FunctionType

import astor
import gast

from dy2st.rewrite import nodes
from dy2st.rewrite.build import function_tree, run_passes


def rewritten_source(function: FunctionType) -> str:
    root = run_passes(function_tree(function.__code__, function.__globals__))
    nodes.fill_positions(root)
    tree = gast.gast_to_ast(gast.Module([root], []))
    _spell_generated_names(tree)
    exact = ast.unparse(tree) + "\n"
    try:
        text: str = astor.to_source(tree)
        # astor wraps long lines, but silently drops syntax that is newer than itself.
        return text if ast.dump(ast.parse(text)) == ast.dump(ast.parse(exact)) else exact
    except (AttributeError, SyntaxError):
        return exact


def _spell_generated_names(tree: ast.AST) -> None:
    fields = [
        (node, field, value)
        for node in ast.walk(tree)
        for field in ("id", "arg", "name")
        if isinstance(value := getattr(node, field, None), str)
    ]
    taken = {value for _, _, value in fields}
    for node, field, value in fields:
        if nodes.is_generated(value):
            spelled = "_" + value[1:]
            while spelled in taken:
                spelled += "_"
            setattr(node, field, spelled)
