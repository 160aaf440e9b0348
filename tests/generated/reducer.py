"""Cuts a program down for as long as it keeps a property, much faster than Hypothesis could."""

import ast
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

from tests.generated.grammar import HEADER, Program
from tests.generated.harness import Verdict, check


def reduce(program: Program, verdict: Verdict, seconds: float = 30) -> Program:
    """A smaller program with the same kind of difference, or else the same first fallback."""
    deadline = time.monotonic() + seconds

    def holds(candidate: Program) -> bool:
        if time.monotonic() > deadline:
            return False
        found = check(candidate)
        if not found.raised <= verdict.raised:  # Such as a read of a deleted variable.
            return False
        if not verdict.difference:
            return verdict.fallbacks[0] in found.fallbacks
        return bool(found.difference) and found.difference.aspect == verdict.difference.aspect

    if verdict.difference:
        program = replace(program, calls=program.calls[: verdict.difference.call + 1])
    for call in reversed(program.calls if len(program.calls) > 1 else ()):
        if holds(candidate := replace(program, calls=(call,))):
            program = candidate
            break
    for edits in (_statement_edits, _expression_edits, _statement_edits):
        program = _apply(program, edits, holds)
    return program


def _apply(program: Program, edits: Callable, holds: Callable[[Program], bool]) -> Program:
    """Try each edit once, keeping those that preserve the property."""
    position = 0
    while True:
        tree = ast.parse(program.source.removeprefix(HEADER))
        available = list(edits(tree.body[0]))
        if position >= len(available):
            return program
        holder, field, new = available[position]
        setattr(holder, field, new)
        candidate = replace(program, source=f"{HEADER}{ast.unparse(tree)}\n")
        if _compiles(candidate.source) and holds(candidate):
            program = candidate
        else:
            position += 1


def _compiles(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "", "exec")
    except SyntaxError:
        return False
    return True


def _ends_a_loop(node: ast.AST) -> bool:
    """Whether this spends or tests a `while` loop's fuel, without which it would never end."""
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target).startswith("fuel")
    is_exit = isinstance(node, ast.If) and isinstance(node.body[0], ast.Break)
    return is_exit and ast.unparse(node.test).startswith("fuel")


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    if not _ends_a_loop(node):
        yield node
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.While) and child is node.test):
                yield from _nodes(child)


def _statement_edits(function: ast.AST) -> Iterator[tuple[ast.AST, str, list]]:
    """Delete a statement, or put one of its blocks in its place."""
    for node in _nodes(function):
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            block = getattr(node, field, None)
            for index, item in reversed(list(enumerate(block if type(block) is list else ()))):
                if _ends_a_loop(item) or isinstance(item, ast.Pass) and len(block) == 1:
                    continue
                before, after = block[:index], block[index + 1 :]
                yield node, field, before + after or ([ast.Pass()] if field == "body" else [])
                if isinstance(item, ast.If | ast.For | ast.While | ast.Try | ast.With):
                    for inner in filter(None, (item.body, getattr(item, "orelse", None))):
                        yield node, field, before + inner + after


def _expression_edits(function: ast.AST) -> Iterator[tuple[ast.AST, str, ast.AST]]:
    """Put an operand in the place of an expression. A `%` stays, as it keeps values small."""
    for node in _nodes(function):
        for field in ("value", "test", "left", "right", "operand"):
            if isinstance(node, ast.While):
                continue
            match getattr(node, field, None):
                case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.IfExp(_, left, right):
                    parts = [left, right]
                case ast.BoolOp(_, parts):
                    pass
                case ast.Tuple(parts) if isinstance(node, ast.Return):
                    pass
                case _:
                    parts = []
            for part in parts:
                yield node, field, part
