"""Dividing a function into pieces: runs of statements that are functions of their own.

A piece shares the function's variables through their cells. It returns None when it runs to its
end, and else the jump that left it: "break", "continue", or a tuple of the value to return. It has
two forms: rewritten for a trace, and native, in which it calls the pieces inside it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import gast

from dy2st.rewrite import build, nodes, scopes
from dy2st.rewrite.liveness import mark_dead_names
from dy2st.rewrite.nodes import Node, at, constant, load
from dy2st.rewrite.passes.simplification import WithoutDeclarations
from dy2st.rewrite.source import NotRewritable, nested_code

DELEGATES = "@delegates"
"""The free variable of native code: a list of the callables that `Delegated` refers to by index."""

_JUMP, _OPERATOR = "@jump", re.compile(r"[-+*/@~<>(&|]|==")
_DEFINITIONS = (*scopes.DEFINITIONS, gast.ClassDef, gast.Import, gast.ImportFrom)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass(eq=False)
class Piece:
    """Consecutive statements of one block."""

    statements: Sequence[Node]
    shared: list[str]
    """The variables that it has in common with the rest, in the order of a closure."""

    @property
    def lines(self) -> range:
        return range(self.statements[0].lineno, self.statements[-1].end_lineno + 1)


@dataclass
class Delegated:
    """What native code leaves to `DELEGATES[index]`."""

    pieces: dict[Node, tuple[Piece, int]]
    """By first statement. The delegate is given a thunk that closes over the shared variables."""
    calls: dict[Node, int]
    """The delegate is given the callee, and returns what to call instead."""


def _named(node: Node, namespace: Mapping[str, Any]) -> object:
    """The global, or the attribute of a module, that an expression such as `np.nan` names."""
    if (
        isinstance(node, gast.Attribute)
        and type(owner := _named(node.value, namespace)) is ModuleType
    ):
        return vars(owner).get(node.attr)
    return namespace.get(node.id) if isinstance(node, gast.Name) else None


def _tests_identity(root: Node, namespace: Mapping[str, Any]) -> bool:
    """As `point is not best` and `root is np.nan` do, unlike `kind is None` or `type(x) is int`."""
    inside = list(gast.walk(root))
    own = {node.id for node in inside if scopes.is_bound(node)}

    def is_variable(side: Node) -> bool:
        is_plain = isinstance(side, gast.Name | gast.Subscript | gast.Attribute)
        return is_plain and bool(_mentioned([side]) & own)

    return any(
        (is_variable(node.left) and is_variable(node.comparators[0]))
        or any(type(_named(side, namespace)) is float for side in (node.left, *node.comparators))
        for node in inside
        if isinstance(node, gast.Compare) and isinstance(node.ops[0], gast.Is | gast.IsNot)
    )


class Outline:
    """One function's tree, from which it makes code for any piece, traced or native."""

    def __init__(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        self.code, self.root = code, build.function_tree(code, namespace)
        if isinstance(self.root, gast.AsyncFunctionDef):
            raise NotRewritable("is a coroutine")
        self._locals = scopes.local_names(self.root)
        self._variables = self._locals | set(code.co_freevars)
        self._quoted = _quoted(self.root.body)
        self._globals = sorted(scopes.declared_names(self.root, gast.Global))
        self.tests_identity = _tests_identity(self.root, namespace)
        _Movable(self.root, "__class__" in code.co_freevars).run()
        mark_dead_names(self.root)
        self._originals = {_identity(inner): inner for inner in nested_code(code)}

    def piece(self, statements: Sequence[Node]) -> Piece:
        mentioned = (_mentioned(statements) | _quoted(statements)) & self._variables
        needed = statements[0].live_before | statements[-1].live_after | _dropped(statements)
        private = (scopes.bound_names(statements) & self.root.uncaptured) - needed - self._quoted
        return Piece(statements, sorted(mentioned - private))

    def may_read_its_caller(self, call: Node) -> bool:
        return not self._variables.isdisjoint(_quoted([*call.args, *call.keywords]))

    def traced(self, piece: Piece) -> CodeType:
        """Its free variables are the runtime, then the shared ones."""
        root = self._function(piece, [_copy(s, None) for s in piece.statements])
        root.borrowed = self._locals & set(piece.shared)
        return build.compile_tree(build.run_passes(root), self.code, piece.shared)

    def native(self, piece: Piece | None, delegated: Delegated) -> CodeType:
        """A piece or the whole function, as it is. Its first free variable is `DELEGATES`."""
        free = list(self.code.co_freevars) if piece is None else piece.shared
        if piece is None:
            args, body = _copy(self.root.args, None), _copy_block(self.root.body, delegated)
            root = at(self.root, gast.FunctionDef("", args, body, [], None, None, []))
            root.body[:0] = self._declarations(free)
            own = self._locals
        else:
            root = self._function(piece, _copy_block(piece.statements, delegated, piece))
            own = (_mentioned(piece.statements) & self._locals) - set(free)
        # A variable that only an inner piece assigns still lives here.
        root.body += [
            gast.AnnAssign(nodes.store(name), load("object"), None, 1)
            for name in sorted(own - set(scopes.parameter_names(root)))
        ]
        root.body.insert(0, gast.Nonlocal([DELEGATES]))
        code = build.compile_closure(root, self.code, [DELEGATES, *free])
        code = self._with_original_functions(code)
        return code.replace(co_name=self.code.co_name, co_qualname=self.code.co_qualname)

    def _declarations(self, free: list[str]) -> list[Node]:
        kinds = ((gast.Global, self._globals), (gast.Nonlocal, free))
        return [kind(list(names)) for kind, names in kinds if names]

    def _function(self, piece: Piece, body: list[Node]) -> Node:
        body = [*self._declarations(piece.shared), *_with_signals(body, in_loop=False)]
        return at(piece.statements[0], nodes.function("@piece", [], body))

    def _with_original_functions(self, code: CodeType) -> CodeType:
        """The functions and classes that it defines are then the very ones that eager mode has."""

        def restored(inner: CodeType) -> CodeType:
            if inner.co_name in _COMPREHENSIONS:
                return self._with_original_functions(inner)
            return self._originals.get(_identity(inner), inner)

        constants = (restored(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_consts=tuple(constants))


def is_definition(statement: Node) -> bool:
    """Made in a trace, it would be the rewritten function or class that lives on."""
    return isinstance(statement, _DEFINITIONS)


def inner_blocks(statement: Node) -> list[list[Node]]:
    """The blocks that may be cut up. A handler's may not: they see the exception being handled."""
    if isinstance(statement, gast.Try | gast.TryStar):
        return [statement.body, statement.orelse]
    return scopes.blocks_of(statement)


def own_calls(statement: Node) -> Iterator[Node]:
    """The calls in a simple statement, or in the header of a compound one."""
    pending = [statement]
    for node in pending:
        if isinstance(node, gast.Call):
            yield node
        if not scopes.opens_scope(node):
            children = gast.iter_child_nodes(node)
            pending += [child for child in children if not isinstance(child, gast.stmt)]


class _Movable(WithoutDeclarations):
    """Also spells out the arguments of `super()`."""

    def __init__(self, function: Node, has_class: bool) -> None:
        super().__init__(function)
        self.instance = [*function.args.posonlyargs, *function.args.args][:1] if has_class else []

    def visit_Call(self, node: Node) -> Node:
        self.generic_visit(node)
        is_super = isinstance(node.func, gast.Name) and node.func.id == "super"
        if is_super and self.instance and not (node.args or node.keywords):
            node.args = [load("__class__"), load(self.instance[0].id)]
        return node


def _mentioned(statements: Sequence[Node]) -> set[str]:
    names = scopes.bound_names(statements)
    for node in (node for statement in statements for node in gast.walk(statement)):
        if isinstance(node, gast.Name):
            names |= {node.id, "__class__"} if node.id == "super" else {node.id}
        elif isinstance(node, gast.Nonlocal):
            names.update(node.names)
    return names


def _quoted(roots: Sequence[Node]) -> set[str]:
    """The names in text that a callee may look up in the frame, as in `query("a > @limit")`."""
    inside = [node for root in roots for node in gast.walk(root)]
    comments = {node.value for node in inside if isinstance(node, gast.Expr)}
    texts = (n.value for n in inside if isinstance(n, gast.Constant) and n not in comments)
    formulas = (text for text in texts if type(text) is str and _OPERATOR.search(text))
    return {name for formula in formulas for name in re.findall(r"\w+", formula)}


def _dropped(statements: Sequence[Node]) -> set[str]:
    """`file = None` is there to finalize what the variable held, though nothing reads it."""
    assignments = (n for n in scopes.walk_scope(statements) if isinstance(n, gast.Assign))
    return scopes.bound_names(
        [n for n in assignments if isinstance(n.value, gast.Constant) and n.value.value is None]
    )


def _identity(code: CodeType) -> tuple[Any, ...]:
    starts = frozenset((line, column) for line, _, column, end in code.co_positions() if end)
    return code.co_name, code.co_firstlineno, code.co_varnames, code.co_freevars, starts


def _copy(node: Any, delegated: Delegated | None) -> Any:
    if isinstance(node, list):
        is_block = delegated and node and isinstance(node[0], gast.stmt)
        return (
            _copy_block(node, delegated)
            if delegated and is_block
            else [_copy(n, delegated) for n in node]
        )
    if not isinstance(node, gast.AST):
        return node
    copy = type(node)(*(_copy(getattr(node, name, None), delegated) for name in node._fields))
    if delegated and node in delegated.calls:
        copy.func = at(node.func, _part(delegated.calls[node], copy.func))
    return gast.copy_location(copy, node) if hasattr(node, "lineno") else copy


def _copy_block(
    block: Sequence[Node], delegated: Delegated, itself: Piece | None = None
) -> list[Node]:
    result: list[Node] = []
    position = 0
    while position < len(block):
        piece, index = delegated.pieces.get(block[position], (itself, 0))
        if piece is None or piece is itself:
            result.append(_copy(block[position], delegated))
            position += 1
        else:
            result += [at(block[position], node) for node in _delegation(piece, index)]
            position += len(piece.statements)
    return result


def _part(index: int, argument: Node) -> Node:
    return gast.Call(gast.Subscript(load(DELEGATES), constant(index), gast.Load()), [argument], [])


def _delegation(piece: Piece, index: int) -> list[Node]:
    """Call a piece, and make the jump that it asks for."""
    thunk = gast.Lambda(nodes.parameters(["@unused"]), nodes.tuple_of(map(load, piece.shared)))
    jumps = {jump for statement in piece.statements for jump in scopes.escaping_jumps(statement)}
    result = [nodes.assign(nodes.store(_JUMP), _part(index, thunk))]
    for kind in (gast.Break, gast.Continue):
        if kind in jumps:
            test = gast.Compare(load(_JUMP), [gast.Eq()], [constant(kind.__name__.lower())])
            result.append(gast.If(test, [kind()], []))
    if gast.Return in jumps:
        value = gast.Subscript(load(_JUMP), constant(0), gast.Load())
        result.append(gast.If(load(_JUMP), [gast.Return(value)], []))
    return result


def _with_signals(block: list[Node], in_loop: bool) -> list[Node]:
    """Turn each jump that would leave the block into a `return` of its signal."""
    for position, statement in enumerate(block):
        if isinstance(statement, gast.Return):
            statement.value = nodes.tuple_of([statement.value or constant(None)])
        elif isinstance(statement, gast.Break | gast.Continue) and not in_loop:
            block[position] = at(statement, gast.Return(constant(type(statement).__name__.lower())))
        for inner in scopes.blocks_of(statement):
            is_loop_body = isinstance(statement, scopes.LOOPS) and inner is statement.body
            _with_signals(inner, in_loop or is_loop_body)
    return block
