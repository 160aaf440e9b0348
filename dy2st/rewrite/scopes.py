"""What belongs to one Python scope: its nodes, its names, and the jumps that leave a statement."""

from collections.abc import Iterable, Iterator

import gast

from dy2st.rewrite.nodes import Node, children, is_block, is_generated

DEFINITIONS = (gast.FunctionDef, gast.AsyncFunctionDef)
FUNCTIONS = (*DEFINITIONS, gast.Lambda)
_SCOPES = frozenset((*FUNCTIONS, gast.ClassDef))
LOOPS = (gast.For, gast.AsyncFor, gast.While)
JUMPS = (gast.Return, gast.Break, gast.Continue)
_SUSPENSIONS = (gast.Yield, gast.YieldFrom, gast.Await, gast.AsyncFor, gast.AsyncWith)


def opens_scope(node: Node) -> bool:
    return type(node) in _SCOPES and not (type(node) is gast.Lambda and is_block(node))


def body_of(scope: Node) -> list[Node]:
    return [scope.body] if isinstance(scope, gast.Lambda) else list(scope.body)


def _header(scope: Node) -> list[Node]:
    """The parts of a definition that the scope around it evaluates."""
    parts = list(getattr(scope, "decorator_list", []))
    if isinstance(scope, gast.ClassDef):
        return [*parts, *scope.bases, *scope.keywords]
    return [*parts, *scope.args.defaults, *filter(None, scope.args.kw_defaults)]


def walk_scope(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes` and all below them, but for the bodies of nested functions and classes."""
    pending = list(nodes)
    for node in pending:
        yield node
        pending += _header(node) if opens_scope(node) else children(node)


def functions_in(scope: Node) -> Iterator[Node]:
    """Yield each function at or below `scope` that can be rewritten, innermost first."""
    if inspects_its_frame(scope):
        return
    for node in list(walk_scope(body_of(scope))):
        if opens_scope(node):
            yield from functions_in(node)
    if isinstance(scope, FUNCTIONS):
        yield scope


def inspects_its_frame(scope: Node) -> bool:
    """Whether it calls `locals()`, `eval` or the like, which would see generated frames."""
    if not hasattr(scope, "inspects_frame"):
        scope.inspects_frame = any(map(_reads_frame, walk_scope(body_of(scope))))
    return bool(scope.inspects_frame)


def _reads_frame(node: Node) -> bool:
    if not (isinstance(node, gast.Call) and isinstance(node.func, gast.Name)):
        return False
    if node.func.id in ("eval", "exec"):
        return len(node.args) == 1
    return node.func.id in ("locals", "vars", "dir") and not node.args


def parameter_names(function: Node) -> list[str]:
    args = function.args
    every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [name.id for name in every if name]


def is_bound(node: Node) -> bool:
    """Whether it is a name that is assigned, deleted or a parameter."""
    return isinstance(node, gast.Name) and not isinstance(node.ctx, gast.Load)


def bound_names(nodes: Iterable[Node]) -> set[str]:
    """The user's names that `nodes` assign or delete in their own scope."""
    names: set[str | None] = set()
    private: set[int] = set()
    for node in walk_scope(nodes):
        if isinstance(node, gast.comprehension):
            private.update(map(id, gast.walk(node.target)))
        elif isinstance(node, gast.AnnAssign) and not (node.simple or node.value):
            private.add(id(node.target))  # `(name): int` does not make the name local.
        elif isinstance(node, gast.Name):
            if not isinstance(node.ctx, gast.Load) and id(node) not in private:
                names.add(node.id)
        elif isinstance(node, (*DEFINITIONS, gast.ClassDef, gast.MatchAs, gast.MatchStar)):
            names.add(node.name)
        elif isinstance(node, gast.MatchMapping):
            names.add(node.rest)
        elif isinstance(node, gast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return {name for name in names if name and not is_generated(name)}


def declared_names(scope: Node, kind: type) -> set[str]:
    """The names in the scope's `global` or `nonlocal` statements."""
    statements: Iterator[Node] = (node for node in walk_scope(body_of(scope)) if type(node) is kind)
    return {name for node in statements for name in node.names}


def local_names(scope: Node) -> set[str]:
    """The names that live in this scope. The first answer is kept, as passes move bindings."""
    if not hasattr(scope, "local_names"):
        names = bound_names(body_of(scope))
        names -= declared_names(scope, gast.Global) | declared_names(scope, gast.Nonlocal)
        if isinstance(scope, FUNCTIONS):
            names.update(name for name in parameter_names(scope) if not is_generated(name))
        scope.local_names = names
    return set(scope.local_names)


def captured_names(scope: Node) -> set[str]:
    """Its local names that functions, classes and generator expressions inside it mention."""
    found, pending = set(), body_of(scope)
    for node in pending:
        if (opens_scope(node) and not is_block(node)) or isinstance(node, gast.GeneratorExp):
            found |= {inner.id for inner in gast.walk(node) if isinstance(inner, gast.Name)}
        else:
            pending += children(node)
    return found & local_names(scope)


def suspends(nodes: Iterable[Node]) -> bool:
    """Whether they yield or await, and so cannot move into another function."""
    return any(
        isinstance(node, _SUSPENSIONS) or getattr(node, "is_async", False)
        for node in walk_scope(nodes)
    )


def has_walrus(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node, gast.NamedExpr) for node in walk_scope(nodes))


def blocks_of(statement: Node) -> list[list[Node]]:
    """The statement lists directly inside a compound statement of the same scope."""
    if opens_scope(statement):
        return []
    clauses = [statement, *getattr(statement, "handlers", []), *getattr(statement, "cases", [])]
    fields = ("body", "orelse", "finalbody")
    return [getattr(part, name) for part in clauses for name in fields if hasattr(part, name)]


def escaping_jumps(statement: Node) -> set[type]:
    """The kinds of jump (`Return`, `Break`, `Continue`) that can leave `statement`."""
    if isinstance(statement, JUMPS):
        return {type(statement)}
    jumps: set[type] = set()
    for block in blocks_of(statement):
        inner = {jump for child in block for jump in escaping_jumps(child)}
        is_loop_body = isinstance(statement, LOOPS) and block is statement.body
        jumps |= inner & {gast.Return} if is_loop_body else inner
    return jumps


class ScopeTransformer(gast.NodeTransformer):  # type: ignore[misc]
    """Rewrites the body of one function and leaves the bodies nested in it alone."""

    needs: tuple[type, ...] = ()
    """If given, it does nothing to code that has none of these nodes."""

    def __init__(self, function: Node) -> None:
        self.function = function

    def run(self) -> None:
        body = self.function.body
        self.function.body = self.visit_all(body) if isinstance(body, list) else self.visit(body)

    def visit_all(self, statements: list[Node]) -> list[Node]:
        return list(super().generic_visit(gast.Module(statements, [])).body)

    def generic_visit(self, node: Node) -> Node:
        if type(node) is gast.Name:
            return node
        if not opens_scope(node):
            return super().generic_visit(node)
        if isinstance(node, FUNCTIONS):
            args = node.args
            args.defaults = self.visit_all(args.defaults)
            args.kw_defaults = [value and self.visit(value) for value in args.kw_defaults]
        return node
