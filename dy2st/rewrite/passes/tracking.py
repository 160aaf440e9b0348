"""Routes each read, write, operator and call through the runtime.

This is what lets a trace see every outside value that it depends on. It runs last, on the whole
tree, and `.code` shows the tree before it: it changes no structure and would bury the rest.
"""

import builtins
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node, at, constant, is_block, load, runtime_call, thunk
from dy2st.rewrite.passes.logic import COMPARISONS

_BINARY = {
    gast.Add: "+",
    gast.Sub: "-",
    gast.Mult: "*",
    gast.MatMult: "@",
    gast.Div: "/",
    gast.FloorDiv: "//",
    gast.Mod: "%",
    gast.Pow: "**",
    gast.LShift: "<<",
    gast.RShift: ">>",
    gast.BitOr: "|",
    gast.BitXor: "^",
    gast.BitAnd: "&",
}
_UNARY = {gast.USub: "-", gast.UAdd: "+", gast.Invert: "~"}
_UNPACKING = (gast.Tuple, gast.List)


class Tracking(gast.NodeTransformer):  # type: ignore[misc]
    """Visits a whole tree, and knows at each node which scope each name belongs to."""

    def __init__(self, free_names: Iterable[str]) -> None:
        # Each visible name is "local", "free", or "plain": left to Python. The rest are global.
        self.kinds = dict.fromkeys(free_names, "free")
        self.inherited = dict(self.kinds)

    def _all(self, items: list[Node]) -> list[Node]:
        return list(self.generic_visit(gast.Module(items, [])).body)

    def _hook(self, name: str, node: Node, *more: Node) -> Node:
        return runtime_call(name, self.visit(node), *more)

    # Scopes

    @contextmanager
    def _scope(self, node: Node) -> Iterator[None]:
        saved = self.kinds, self.inherited
        kinds = {k: "free" if v == "local" else v for k, v in self.inherited.items()}
        kinds |= {parameter.name: "plain" for parameter in getattr(node, "type_params", ())}
        for name in scopes.declared_names(node, gast.Global):
            kinds.pop(name, None)
        if isinstance(node, gast.ClassDef):
            own = scopes.bound_names(node.body) | {"__module__", "__qualname__", "__annotations__"}
            own |= {"__class__"} & set(kinds)  # A thunk would see this class's, not the outer one.
            self.inherited = kinds | {"__class__": "free"}
            self.kinds = kinds | dict.fromkeys(own, "plain")
        else:
            # A piece of a function has that function's locals as free variables.
            own = scopes.local_names(node) | getattr(node, "borrowed", set())
            self.kinds = self.inherited = kinds | dict.fromkeys(own, "local")
        yield
        self.kinds, self.inherited = saved

    def _header(self, node: Node) -> None:
        if isinstance(node, scopes.FUNCTIONS):
            node.args.defaults = self._all(node.args.defaults)
            node.args.kw_defaults = [v and self.visit(v) for v in node.args.kw_defaults]
        else:
            node.bases, node.keywords = self._all(node.bases), self._all(node.keywords)
        if not isinstance(node, gast.Lambda):
            node.decorator_list = [at(d, self._hook("callee", d)) for d in node.decorator_list]

    def visit_FunctionDef(self, node: Node) -> Node:
        if is_block(node):
            node.body = self._all(node.body)
            return node
        self._header(node)
        if not getattr(node, "is_root", False):
            node.decorator_list.append(nodes.runtime("new"))
        if not scopes.inspects_its_frame(node):
            with self._scope(node):
                self._function_body(node)
        return self._binding(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def _function_body(self, node: Node) -> None:
        shared = scopes.declared_names(node, gast.Nonlocal)
        cells = [
            thunk(nodes.tuple_of(map(load, sorted(names))))
            for names in (scopes.local_names(node), shared)
        ]
        keywords = [load(node.args.kwarg.id)] if node.args.kwarg else []
        names = tuple(sorted(scopes.captured_names(node)))
        frame = runtime_call(
            "Frame", *cells, *keywords, captured=constant(names) if names else None
        )
        start = int(gast.get_docstring(node) is not None)
        body = self._all(node.body[start:]) or [gast.Pass()]
        declarations = [s for s in body if isinstance(s, gast.Global | gast.Nonlocal)]
        body = [s for s in body if s not in declarations] or [gast.Pass()]
        if scopes.suspends(body) or isinstance(node, gast.AsyncFunctionDef):
            suspendable = gast.Attribute(frame, "suspendable", gast.Load())
            body = [gast.Expr(gast.Call(suspendable, [], [])), *body]
        else:
            for statement in scopes.walk_scope(body):
                if isinstance(statement, gast.Return) and statement.value:
                    statement.value = runtime_call("returning", statement.value)
            body = [gast.With([gast.withitem(frame, None)], body, None)]
        node.body[start:] = declarations + body

    def visit_Lambda(self, node: Node) -> Node:
        if is_block(node):
            return self.generic_visit(node)
        self._header(node)
        if not scopes.inspects_its_frame(node):
            is_tied = scopes.suspends([node.body]) or scopes.has_walrus([node.body])
            with self._scope(node):
                body = self.visit(node.body)
            node.body = body if is_tied else runtime_call("lambda_body", thunk(body))
        return at(node, runtime_call("new", node))

    def visit_ClassDef(self, node: Node) -> Node:
        self._header(node)
        if not scopes.inspects_its_frame(node):
            node.decorator_list.insert(0, nodes.runtime("new"))
            with self._scope(node):
                node.body = self._all(node.body)
        return self._binding(node)

    def _binding(self, node: Node) -> list[Node]:
        """`def`, `class` and `import` cannot assign through the runtime."""
        if getattr(node, "is_root", False) or scopes.bound_names([node]) <= set(self.kinds):
            return [node]
        return [at(node, gast.Expr(runtime_call("define_global"))), node]

    visit_Import = _binding

    def visit_ImportFrom(self, node: Node) -> list[Node]:
        result = self._binding(node)
        for alias in node.names:
            if self.kinds.get(name := alias.asname or alias.name, "plain") != "plain":
                where = map(constant, ("." * node.level + (node.module or ""), alias.name))
                value = runtime_call("imported", load(name), *where)
                result.append(at(node, nodes.assign(nodes.store(name), value)))
        return result

    def visit_ListComp(self, node: Node) -> Node:
        first = node.generators[0]
        items = self.visit(first.iter)
        saved = self.kinds, self.inherited
        names = scopes.bound_names(clause.target for clause in node.generators)
        self.kinds = self.inherited = self.inherited | dict.fromkeys(names, "plain")
        for clause in node.generators:
            source = items if clause is first else self.visit(clause.iter)
            if not clause.is_async:
                source = runtime_call("each", source, constant(_shape(clause.target)))
            clause.iter, clause.target = source, self.visit(clause.target)
            clause.ifs = [self._hook("testable", condition) for condition in clause.ifs]
        if isinstance(node, gast.DictComp):
            node.key, node.value = self._hook("key", node.key), self.visit(node.value)
        elif isinstance(node, gast.SetComp):
            node.elt = self._hook("key", node.elt)
        else:
            node.elt = self.visit(node.elt)
        self.kinds, self.inherited = saved
        return at(node, runtime_call("new", node))

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    # Names

    def visit_Name(self, node: Node) -> Node:
        kind = self.kinds.get(node.id)
        if kind == "plain" or nodes.is_generated(node.id) or node.id == "__debug__":
            return node
        if kind is None:
            return gast.copy_location(
                gast.Attribute(runtime_call("module"), node.id, node.ctx), node
            )
        if not isinstance(node.ctx, gast.Load):
            return node
        return gast.copy_location(runtime_call(f"load_{kind}", thunk(node)), node)

    def visit_Delete(self, node: Node) -> list[Node]:
        result = []
        for target in node.targets:
            if isinstance(target, _UNPACKING):
                result += self.visit_Delete(at(node, gast.Delete(target.elts)))
                continue
            if isinstance(target, gast.Name) and self.kinds.get(target.id) in ("local", "free"):
                result.append(at(node, gast.Expr(self.visit(at(target, load(target.id))))))
            result.append(at(node, gast.Delete([self.visit(target)])))
        return [*result, _closing_dropped(node)]

    def visit_Assign(self, node: Node) -> list[Node]:
        value = self.visit(node.value)
        result = []
        if len(node.targets) > 1:
            result.append(at(node, nodes.assign(nodes.store("@value"), value)))
        for target in node.targets:
            source = load("@value") if len(node.targets) > 1 else value
            if isinstance(target, _UNPACKING):
                source = runtime_call("unpack", source, constant(_shape(target)))
            stars = [n.value for n in gast.walk(target) if isinstance(n, gast.Starred)]
            result.append(gast.copy_location(nodes.assign(self.visit(target), source), node))
            for star in stars:
                if isinstance(star, gast.Name):
                    result.append(at(node, gast.Expr(runtime_call("new", load(star.id)))))
        if len(node.targets) > 1:
            result.append(gast.Delete([gast.Name("@value", gast.Del(), None, None)]))
        return [*result, _closing_dropped(node)]

    def visit_AnnAssign(self, node: Node) -> Node:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_AugAssign(self, node: Node) -> Node:
        target, value = node.target, self.visit(node.value)
        if isinstance(target, gast.Name):
            old = self.visit(at(target, load(target.id)))
            new = runtime_call("binary", constant(_BINARY[type(node.op)] + "="), old, value)
            return at(node, nodes.assign(self.visit(target), new))
        node.target, node.value = self.visit(target), value
        node.target.value.func.attr = "updating"
        return node

    def visit_NamedExpr(self, node: Node) -> Node:
        node.value = self.visit(node.value)
        return node

    def visit_TypeAlias(self, node: Node) -> Node:
        return node

    # Operations

    def visit_Attribute(self, node: Node) -> Node:
        if not _is_runtime(node):
            node.value = self._hook("view", node.value)
        return node

    def visit_Subscript(self, node: Node) -> Node:
        node.value, node.slice = self._hook("view", node.value), self.visit(node.slice)
        return node

    def visit_Call(self, node: Node) -> Node:
        if _is_runtime(node.func):
            return self._runtime_call(node)
        self.generic_visit(node)
        if not (isinstance(node.func, gast.Name) and nodes.is_generated(node.func.id)):
            node.func = runtime_call("callee", node.func)
        return node

    def _runtime_call(self, node: Node) -> Node:
        """Visit a call that an earlier pass made, but not its thunks that only name a variable."""
        name = node.func.attr
        targets = {"assign": [0], "AsName": [0], "Star": [0], "Keys": [2], "super_": [1, 2]}
        for index, argument in enumerate(node.args):
            if index not in targets.get(name, ()):
                node.args[index] = self.visit(argument)
        for keyword in node.keywords:
            if keyword.arg is None:
                keyword.value = self._hook("mapping", keyword.value)
            elif keyword.arg != "target" or name == "consume":
                keyword.value = self.visit(keyword.value)
        return runtime_call("close_dropped", node) if name in ("for_", "consume") else node

    def visit_keyword(self, node: Node) -> Node:
        node.value = self.visit(node.value) if node.arg else self._hook("mapping", node.value)
        return node

    def visit_Starred(self, node: Node) -> Node:
        is_read = isinstance(node.ctx, gast.Load)
        node.value = self._hook("unpack", node.value) if is_read else self.visit(node.value)
        return node

    def visit_BinOp(self, node: Node) -> Node:
        operands = self.visit(node.left), self.visit(node.right)
        return at(node, runtime_call("binary", constant(_BINARY[type(node.op)]), *operands))

    def visit_UnaryOp(self, node: Node) -> Node:
        if isinstance(node.op, gast.Not):
            return at(node, self._hook("not_", node.operand))
        if isinstance(node.operand, gast.Constant):
            return node
        symbol = constant(_UNARY[type(node.op)])
        return at(node, runtime_call("unary", symbol, self.visit(node.operand)))

    def visit_Compare(self, node: Node) -> Node:
        if len(node.ops) > 1:
            node.left = self._hook("testable", node.left)
            node.comparators = [self._hook("testable", value) for value in node.comparators]
            return node
        operands = self.visit(node.left), self.visit(node.comparators[0])
        return at(node, runtime_call("binary", constant(COMPARISONS[type(node.ops[0])]), *operands))

    def visit_List(self, node: Node) -> Node:
        self.generic_visit(node)
        return at(node, runtime_call("new", node)) if isinstance(node.ctx, gast.Load) else node

    def _key(self, node: Node) -> Node:
        is_plain = isinstance(node, gast.Constant | gast.Starred)
        return self.visit(node) if is_plain else self._hook("key", node)

    def visit_Set(self, node: Node) -> Node:
        node.elts = [self._key(element) for element in node.elts]
        return at(node, runtime_call("new", node))

    def visit_Dict(self, node: Node) -> Node:
        pairs = list(zip(node.keys, node.values, strict=True))
        node.values = [self.visit(v) if k else self._hook("mapping", v) for k, v in pairs]
        node.keys = [key and self._key(key) for key in node.keys]
        return at(node, runtime_call("new", node))

    def visit_JoinedStr(self, node: Node) -> Node:
        return at(node, runtime_call("text", *self._all(node.values)))

    def visit_FormattedValue(self, node: Node) -> Node:
        conversion = constant(chr(node.conversion) if node.conversion > 0 else "")
        value = self.visit(node.value)
        spec = self.visit(node.format_spec) if node.format_spec else constant("")
        return runtime_call("field", value, conversion, spec)

    def visit_Raise(self, node: Node) -> Node:
        node.exc = node.exc and self._hook("exception", node.exc)
        node.cause = node.cause and self._hook("exception", node.cause)
        return node

    # Control flow that had to stay Python: in generators and class bodies

    def visit_If(self, node: Node) -> Node:
        self.generic_visit(node)
        node.test = runtime_call("testable", node.test)
        return node

    visit_While = visit_IfExp = visit_Assert = visit_If

    def visit_BoolOp(self, node: Node) -> Node:
        *tested, last = node.values
        node.values = [*(self._hook("testable", value) for value in tested), self.visit(last)]
        return node

    def visit_For(self, node: Node) -> Node:
        shape = constant(_shape(node.target))
        self.generic_visit(node)
        node.iter = runtime_call("each", node.iter, shape)
        return [node, _closing_dropped(node)]

    def visit_YieldFrom(self, node: Node) -> Node:
        node.value = self._hook("delegate", node.value)
        return node

    def visit_With(self, node: Node) -> Node:
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = runtime_call("manager", item.context_expr)
        return _as_plain_handler(node, True)

    def visit_Try(self, node: Node) -> Node:
        cleans_up = node.finalbody or any(map(_may_catch_close, node.handlers))
        self.generic_visit(node)
        reraise = gast.ExceptHandler(nodes.runtime("Escape"), None, [gast.Raise(None, None)])
        node.handlers.insert(0, reraise)
        return _as_plain_handler(node, bool(cleans_up))

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: Node) -> Node:
        node.type, node.body = node.type and self.visit(node.type), self._all(node.body)
        return node

    def visit_match_case(self, node: Node) -> Node:
        node.guard, node.body = node.guard and self.visit(node.guard), self._all(node.body)
        return node


def _closing_dropped(statement: Node) -> Node:
    return at(statement, gast.Expr(runtime_call("close_dropped")))


def _as_plain_handler(statement: Node, cleans_up: bool) -> Node:
    """For a `try` or a `with` that could not become a call on blocks."""
    names = ["Cleanup"] * (cleans_up and scopes.suspends([statement])) + ["PlainHandler"]
    items = [gast.withitem(runtime_call(name), None) for name in names]
    return at(statement, gast.With(items, [statement], None))


def _may_catch_close(handler: Node) -> bool:
    """Whether it may catch `GeneratorExit`. Only built-in classes are known not to."""
    kinds = handler.type.elts if isinstance(handler.type, gast.Tuple) else [handler.type]
    classes = [vars(builtins).get(getattr(kind, "id", "")) for kind in kinds]
    return not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes)


def _is_runtime(node: Node) -> bool:
    return isinstance(node, gast.Attribute) and getattr(node.value, "id", None) == nodes.RUNTIME


def _shape(target: Node) -> object:
    """How a target unpacks: None for one value, "*" for a star, or a tuple of shapes."""
    if isinstance(target, _UNPACKING):
        return tuple(map(_shape, target.elts))
    return "*" if isinstance(target, gast.Starred) else None
