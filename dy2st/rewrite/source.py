"""Finding the syntax tree that a live code object was compiled from."""

import __future__

import ast
import copy
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

FUTURE_FLAGS = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag


class NotRewritable(Exception):
    """The function has to be run as it is. The message completes "the function ..."."""


@dataclass(frozen=True)
class Definition:
    """A function's node in its parsed file."""

    node: FunctionNode
    class_name: str | None
    """The innermost enclosing class, which decides how private names are spelled."""


def find_definition(code: CodeType, namespace: Mapping[str, Any]) -> Definition:
    """Return the tree of `code`, after checking that it still compiles to the same bytecode."""
    filename = code.co_filename
    text = ""
    for is_retry in (False, True):
        if is_retry:
            linecache.checkcache(filename)  # The module may have been edited and reloaded.
        text = "".join(linecache.getlines(filename, dict(namespace))) or text
        module = _parse(text, filename) if text else None
        if module and _compiles_to(code, module, text, namespace):
            found = _locate(code, module)
            if found:
                return found
    for cell in _bodies_of_magic_cells(namespace) if filename.startswith("<") else ():
        module = _parse(cell, filename)
        if (
            module
            and _compiles_to(code, module, cell, namespace)
            and (found := _locate(code, module))
        ):
            return found
    raise NotRewritable("has been edited since it was imported" if text else "has no source file")


def _bodies_of_magic_cells(namespace: Mapping[str, Any]) -> Iterator[str]:
    """IPython keeps no source for a `%%time` cell but a call with its text, the latest last."""
    if "get_ipython" not in namespace:
        return
    for entry in reversed([*linecache.cache.values()]):
        lines = entry[2] if len(entry) > 2 else []
        if len(lines) == 1 and "run_cell_magic" in lines[0] and (call := _parse(lines[0], "")):
            texts = [n.value for n in ast.walk(call) if isinstance(n, ast.Constant)]
            yield namespace["get_ipython"]().transform_cell(str(texts[-1] if texts else ""))


@functools.lru_cache(maxsize=32)
def _parse(text: str, filename: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, filename)
    except (SyntaxError, ValueError):
        return None


def _compiles_to(code: CodeType, module: ast.Module, text: str, names: Mapping[str, Any]) -> bool:
    flags = code.co_flags & FUTURE_FLAGS
    if "@pytest_ar" in names:
        module = _with_pytest_asserts(text, code.co_filename)
    if code in _code_objects(module, code.co_filename, flags):
        return True
    # IPython compiles each statement of a cell alone, which can give other bytecode.
    own = [s for s in module.body if _first_line(s) <= code.co_firstlineno <= (s.end_lineno or 0)]
    return code in _code_objects(ast.Module(own, []), code.co_filename, flags)


@functools.lru_cache(maxsize=8)
def _with_pytest_asserts(text: str, filename: str) -> ast.Module:
    module = copy.deepcopy(_parse(text, filename))
    assert module is not None
    with warnings.catch_warnings(action="ignore"):
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(module, text.encode(), filename)
    return module


@functools.lru_cache(maxsize=32)
def _code_objects(module: ast.Module, filename: str, flags: int) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return list(nested_code(compile(module, filename, "exec", flags, dont_inherit=True)))
    except SyntaxError:
        return []


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]))


def _locate(code: CodeType, module: ast.Module) -> Definition | None:
    line, found = code.co_firstlineno, []
    pending: list[tuple[ast.AST, str | None]] = [(module, None)]
    for node, class_name in pending:
        if isinstance(node, ast.stmt) and not _first_line(node) <= line <= (node.end_lineno or 0):
            continue
        if isinstance(node, FunctionNode) and _first_line(node) == line and _fits(code, node):
            found.append(Definition(node, class_name))
        for child in ast.iter_child_nodes(node):
            in_class = isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)
            pending.append((child, getattr(node, "name", None) if in_class else class_name))
    return found[-1] if found else None  # Breadth first, so the last is the innermost.


def _fits(code: CodeType, node: FunctionNode) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    if code.co_name != "<lambda>":
        return False
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [
        ((line or 0, column or 0), (end_line or 0, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    return bool(spans) and all(first <= start and end <= last for start, end in spans)
