"""Running the passes, and compiling their result under the user's file name and line numbers."""

import contextlib
import functools
import re
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import gast

from dy2st.rewrite import nodes, scopes
from dy2st.rewrite.nodes import Node
from dy2st.rewrite.passes import PASSES
from dy2st.rewrite.passes.private_names import mangle_private_names
from dy2st.rewrite.passes.tracking import Tracking
from dy2st.rewrite.source import FUTURE_FLAGS, NotRewritable, find_definition

_ROOT = "@function"
_GENERATED_SCOPE = re.compile(r"@\w+\.<locals>\.")

# By identity: code objects of different files can compare equal.
_cache: dict[int, CodeType | str] = {}


def is_rewritten(code: CodeType) -> bool:
    return nodes.RUNTIME in code.co_freevars


def function_tree(code: CodeType, namespace: Mapping[str, Any]) -> Node:
    """The function's tree, as a `def` that can be compiled outside its class."""
    definition = find_definition(code, namespace)
    try:
        root = gast.ast_to_gast(definition.node)
    except (AttributeError, TypeError) as error:
        raise NotRewritable(f"uses syntax that gast cannot read ({error})") from None
    if isinstance(root, gast.Lambda):
        body = [nodes.at(root.body, gast.Return(root.body))]
        root = nodes.at(root, gast.FunctionDef("@lambda", root.args, body, [], None, None, []))
    if scopes.inspects_its_frame(root):
        raise NotRewritable("inspects its own variables with locals(), eval() or the like")
    root.decorator_list = []
    mangle_private_names(root, definition.class_name)
    return root


def run_passes(root: Node) -> Node:
    """Rewrite the control flow of a function and of those inside it."""
    present = {type(node) for node in nodes.walk(root)}
    for rewrite in (p for p in PASSES if not p.needs or not present.isdisjoint(p.needs)):
        for function in list(scopes.functions_in(root)):
            rewrite(function).run()
    return root


@contextlib.contextmanager
def deep_trees() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4000)  # Each level of a tree costs a visitor several frames.
    try:
        yield
    except (RecursionError, SyntaxError) as error:
        raise NotRewritable(f"is nested too deeply to rewrite ({error})") from None
    finally:
        sys.setrecursionlimit(limit)


def rewritten_code(code: CodeType, namespace: Mapping[str, Any]) -> CodeType:
    if is_rewritten(code):
        return code
    if id(code) not in _cache:
        try:
            with deep_trees():
                root = run_passes(function_tree(code, namespace))
                _cache[id(code)] = compile_tree(root, code, code.co_freevars)
        except NotRewritable as error:
            _cache[id(code)] = str(error)
        weakref.finalize(code, _cache.pop, id(code), None)
    result = _cache[id(code)]
    if isinstance(result, str):
        raise NotRewritable(result)
    return result


def rebuild(
    function: FunctionType, code: CodeType, cells: Mapping[str, CellType], **changes: Any
) -> FunctionType:
    """A function like `function`, with other code and closure cells."""
    closure = tuple(cells[name] for name in code.co_freevars)
    namespace = changes.pop("namespace", function.__globals__)
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", *functools.WRAPPER_ASSIGNMENTS):
        setattr(copy, name, getattr(function, name))
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def compile_tree(root: Node, original: CodeType, free_names: Sequence[str]) -> CodeType:
    """Compile what the passes have rewritten."""
    root.is_root = True
    _drop_header(root)
    Tracking(free_names).visit(root)
    code = compile_closure(root, original, [nodes.RUNTIME, *free_names])
    return _restore_names(code, original.co_name, original.co_qualname)


def compile_closure(root: Node, original: CodeType, free_names: Sequence[str]) -> CodeType:
    _drop_header(root)
    # The enclosing function exists only to make the free variables free again.
    outer = nodes.at(root, nodes.function("@outer", free_names, [root]))
    nodes.fill_positions(outer)
    tree = gast.gast_to_ast(gast.Module([outer], []))
    with warnings.catch_warnings(action="ignore"):
        flags = original.co_flags & FUTURE_FLAGS
        code: CodeType = compile(tree, original.co_filename, "exec", flags, dont_inherit=True)
    for name in ("@outer", _ROOT):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _drop_header(root: Node) -> None:
    """The function that is made of the code gets these from the original."""
    root.name, root.type_params = _ROOT, []
    root.args.defaults, root.args.kw_defaults = [], [None] * len(root.args.kwonlyargs)


def _restore_names(code: CodeType, owner: str, root_qualname: str) -> CodeType:
    """Hide generated scopes from tracebacks and from `__qualname__`."""

    def cleaned(qualname: str) -> str:
        return _GENERATED_SCOPE.sub("", qualname.replace(f"@outer.<locals>.{_ROOT}", root_qualname))

    is_thunk = code.co_name == "<lambda>" and "lambda_body" not in code.co_names
    name = owner if is_thunk or nodes.is_generated(code.co_name) else code.co_name
    constants = [
        _restore_names(constant, name, root_qualname)
        if isinstance(constant, CodeType)
        else cleaned(constant)
        if isinstance(constant, str) and constant == code.co_qualname
        else constant
        for constant in code.co_consts
    ]
    qualname = cleaned(code.co_qualname)
    return code.replace(co_name=name, co_qualname=qualname, co_consts=tuple(constants))
