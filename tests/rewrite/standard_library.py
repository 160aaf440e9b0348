"""Passes each function of Python's standard library through the rewriter, without running any.

python -m tests.rewrite.standard_library
"""

import ast
import collections
import inspect
import sys
import sysconfig
import traceback
import warnings
from pathlib import Path

from dy2st.rewrite import build, outline
from dy2st.rewrite.source import NotRewritable, nested_code

ROOT = Path(sysconfig.get_path("stdlib"))


def functions_of(path):
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
            module = compile(tree, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # CPython's tests hold files that are wrong on purpose.
        return []
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
    names = {"<lambda>", *(node.name for node in ast.walk(tree) if isinstance(node, kinds))}
    is_function = inspect.CO_NEWLOCALS
    return [c for c in nested_code(module) if c.co_flags & is_function and c.co_name in names]


def outcome(code):
    """Both the rewriting for a trace, and the cutting for partial graphs."""
    try:
        build.rewritten_code(code, {})
    except NotRewritable as why:
        return f"left as it is: {why}"
    try:
        whole = outline.Outline(code, {})
    except NotRewritable:
        return "rewritten"
    piece = whole.piece(whole.root.body[len(whole.root.body) // 2 :])
    delegated = outline.Delegated({piece.statements[0]: (piece, 0)}, {})
    assert whole.native(None, delegated).co_freevars == (outline.DELEGATES, *code.co_freevars)
    assert whole.native(piece, delegated).co_freevars[1:] == tuple(piece.shared)
    assert whole.traced(piece).co_freevars[1:] == tuple(piece.shared)
    return "rewritten"


def sweep(paths):
    counts = collections.Counter()
    for path in paths:
        for code in functions_of(path):
            try:
                with build.deep_trees():
                    result = outcome(code)
            except Exception:
                result = "crashed"
                traceback.print_exc(-2)
            counts[result] += 1
            if result != "rewritten" and "locals()" not in result:
                print(f"{path}:{code.co_firstlineno}: {result}", flush=True)
    return counts


if __name__ == "__main__":
    parts = {path: path.relative_to(ROOT).parts for path in sorted(ROOT.rglob("*.py"))}
    skipped = {"site-packages", "test", "tests", "idle_test"}
    counts = sweep(path for path, names in parts.items() if skipped.isdisjoint(names))
    for result, count in counts.most_common():
        print(f"{count:6} {result}")
    sys.exit(bool(counts["crashed"]))
