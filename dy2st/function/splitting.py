"""Partial graphs: running a refused function in Python, with all of it that can be compiled.

The statements at the refused line stay Python. The statements around them, the blocks inside them
and the functions that they call become *pieces*. A piece that is refused in its turn has not run,
so it is split in the same way on the spot. The function's native code follows each change, and so
ends up with a call for each piece that pays, and with nothing else.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from dy2st.errors import Refusal, Site
from dy2st.function.cache import Cache
from dy2st.function.pieces import LeftToPython, PieceCache
from dy2st.function.switch import is_enabled
from dy2st.function.tracing import lock
from dy2st.ir.jax_compat import runs_now
from dy2st.rewrite import outline, scopes
from dy2st.rewrite.build import deep_trees, is_rewritten
from dy2st.rewrite.nodes import Node
from dy2st.rewrite.outline import Delegated, Outline, Piece
from dy2st.rewrite.source import NotRewritable
from dy2st.runtime import hooks
from dy2st.staging.cleanups import is_for_cleanup
from dy2st.staging.trace import current
from dy2st.state.provenance import is_kept, is_users

_STACK_READERS = {"_getframe", "currentframe", "extract_stack", "print_stack", "stacklevel"}
_MAX_FUNCTIONS = 1000


class Splitter:
    """The functions that one static function's calls have reached in Python."""

    def __init__(self, whole: Cache, report: Callable[[Refusal], None]) -> None:
        self.whole, self.report = whole, report
        self._functions: dict[int, _Function] = {}

    def call(
        self, refusal: Refusal, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call that was refused as a whole."""
        function, bind = _unbound(target)
        known = self.function_for(function)
        if known is None or known.is_plain or not runs_now() or is_for_cleanup(refusal):
            return target(*args, **kwargs)
        if known.cache:
            known.give_up(function, LeftToPython(refusal=refusal))
        return bind(known.in_python(function))(*args, **kwargs)

    def call_generator(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, bind = _unbound(target)
        known = self.function_for(function)
        if known is None or not runs_now():
            return target(*args, **kwargs)
        if known.cache:
            known.cut_at_yields(function)
        return bind(known.in_python(function))(*args, **kwargs)

    def function_for(self, function: Any) -> "_Function | None":
        if type(function) is not FunctionType:
            return None
        code = function.__code__
        if id(code) not in self._functions:
            is_closed = is_kept(function) or is_rewritten(code) or _reads_the_stack(code)
            if is_closed or not is_users(function) or len(self._functions) >= _MAX_FUNCTIONS:
                return None
            self._functions.setdefault(id(code), _Function(self, code))
        return self._functions[id(code)]

    def caches(self) -> Iterator[Cache]:
        for function in list(self._functions.values()):
            pieces = [d for d in function.delegates if isinstance(d, _CompiledPiece)]
            yield from filter(None, [function.cache, *(piece.cache for piece in pieces)])

    def describe(self) -> Iterator[str]:
        for function in list(self._functions.values()):
            yield from function.describe()


class _Function:
    """A function of the user's: compiled whole while it has a `cache`, and after that split."""

    def __init__(self, splitter: Splitter, code: CodeType) -> None:
        self.splitter, self.code = splitter, code
        self.cache: PieceCache | None = PieceCache(splitter.whole)
        self.outline: Outline
        self.delegated = Delegated({}, {})
        self.delegates: list[Any] = []
        self.cell = CellType(self.delegates)
        self.in_python_because: dict[range, str] = {}
        self._native: dict[Piece | None, CodeType] = {}

    @property
    def is_plain(self) -> bool:
        return not (self.cache or self.delegated.pieces or self.delegated.calls)

    def call(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        if cache := self.cache:
            try:
                return cache.run(function, args, kwargs)
            except LeftToPython as left:
                if left.why:
                    self.give_up(function, left)
        return self.in_python(function)(*args, **kwargs)

    def in_python(self, function: FunctionType) -> Any:
        if not (self.delegated.pieces or self.delegated.calls):
            return function
        closure = (self.cell, *(function.__closure__ or ()))
        defaults, name = function.__defaults__, function.__name__
        native = FunctionType(self.native(None), function.__globals__, name, defaults, closure)
        native.__kwdefaults__, native.__qualname__ = function.__kwdefaults__, function.__qualname__
        return native

    def native(self, piece: Piece | None) -> CodeType:
        if code := self._native.get(piece):
            return code
        with lock, deep_trees():
            return self._native.setdefault(piece, self.outline.native(piece, self.delegated))

    def give_up(self, function: FunctionType, left: LeftToPython) -> None:
        with lock:
            cache, self.cache = self.cache, None
            if not (cache and left.refusal) or inspect.isgeneratorfunction(function):
                return
            try:
                with deep_trees():
                    self.outline = Outline(self.code, function.__globals__)
                    self._split(self.outline.root.body, left.refusal)
                    self.native(None)
            except NotRewritable:
                self.delegated = Delegated({}, {})
        self.splitter.report(left.refusal)

    def cut_at_yields(self, function: FunctionType) -> None:
        with lock, deep_trees(), contextlib.suppress(NotRewritable):
            if self.cache:
                self.cache, self.outline = None, Outline(self.code, function.__globals__)
                self._make_pieces(self.outline.root.body, None, "it yields")

    def retire(self, piece: Piece, left: LeftToPython) -> None:
        with lock:
            if self.delegated.pieces.get(piece.statements[0], (None,))[0] is not piece:
                return
            del self.delegated.pieces[piece.statements[0]]
            if left.refusal:
                self._split(piece.statements, left.refusal)
            else:
                self.in_python_because[piece.lines] = left.why
                self._native = {}
        if left.refusal:
            self.splitter.report(left.refusal)

    def stop_routing(self, call: Node) -> None:
        with lock:
            if self.delegated.calls.pop(call, None) is not None:
                self._native = {}

    def _split(self, statements: Sequence[Node], refusal: Refusal) -> None:
        place, lines = (self.code.co_filename, self.code.co_name), Piece(statements, []).lines
        own = [s.line for s in refusal.stack if (s.file, s.function) == place and s.line in lines]
        if own and any(own[-1] in Piece([s], []).lines for s in statements):
            self._make_pieces(statements, own[-1], refusal.cause)
        elif middle := len(statements) // 2:  # No one line is to blame, so look for it by halves.
            self._make_pieces(statements[:middle], None, "")
            self._make_pieces(statements[middle:], None, "")
        else:
            self._open(statements[0], None, refusal.cause)
        self._native = {}

    def _make_pieces(self, block: Sequence[Node], line: int | None, cause: str) -> None:
        """Open the statements on `line`, and make pieces of the others."""
        run: list[Node] = []
        for statement in [*block, None]:
            is_refused = statement is not None and (
                line in Piece([statement], []).lines or scopes.suspends([statement])
            )
            if statement is not None and not is_refused and not outline.is_definition(statement):
                run.append(statement)
                continue
            if run:
                piece = self.outline.piece(run)
                self.delegated.pieces[run[0]] = piece, self._add(_CompiledPiece(self, piece))
                run = []
            if is_refused:
                self._open(statement, line, cause)

    def _open(self, statement: Node, line: int | None, cause: str) -> None:
        blocks = [block for block in outline.inner_blocks(statement) if block]
        is_around = any(line in Piece(block, []).lines for block in blocks)
        last = blocks[0][0].lineno - 1 if blocks else statement.end_lineno
        lines = range(statement.lineno, max(last, statement.lineno) + 1)
        self.in_python_because[lines] = f"it holds line {line}" if is_around else cause
        for call in outline.own_calls(statement):
            if not self.outline.may_read_its_caller(call):
                self.delegated.calls[call] = self._add(functools.partial(self._route, call))
        for block in blocks:
            self._make_pieces(block, line, cause)

    def _add(self, delegate: Callable[..., Any]) -> int:
        self.delegates.append(delegate)
        return len(self.delegates) - 1

    def _route(self, call: Node, callee: Any) -> Any:
        function, bind = _unbound(callee)
        known = self.splitter.function_for(function)
        if known is None or known.is_plain:
            self.stop_routing(call)
            return callee
        # A generator expression may go on anywhere.
        is_free = is_enabled() and not current() and runs_now()
        return bind(functools.partial(known.call, function)) if is_free else callee

    def describe(self) -> Iterator[str]:
        code = self.code
        if self.cache and self.cache.trace_count:
            yield f"{code.co_name}(): {_compiled(self.cache)}"
        rows = {lines: f"Python: {why}" for lines, why in self.in_python_because.items()}
        for piece, index in self.delegated.pieces.values():
            rows[piece.lines] = _compiled(self.delegates[index].cache)
        for lines in sorted(rows, key=lambda lines: lines.start):
            span = f"lines {lines[0]}-{lines[-1]}" if lines[1:] else f"line {lines[0]}"
            text = Site(code.co_filename, lines[0], "").text
            yield f"{code.co_name}(), {span} ({text}{' ...' if lines[1:] else ''}): {rows[lines]}"


class _CompiledPiece:
    """A run of statements that is compiled by itself, for as long as it has a `cache`."""

    def __init__(self, owner: _Function, piece: Piece) -> None:
        self.owner, self.piece = owner, piece
        self.cache: PieceCache | None = PieceCache(
            owner.splitter.whole, owner.outline.tests_identity, self._native_of
        )
        self._runtime = CellType(hooks)

    @functools.cached_property
    def _traced(self) -> CodeType:
        try:
            with lock, deep_trees():
                return self.owner.outline.traced(self.piece)
        except NotRewritable as why:
            raise LeftToPython(f"it {why}") from None

    def __call__(self, thunk: FunctionType) -> Any:
        owner, namespace, cells = self.owner, thunk.__globals__, thunk.__closure__ or ()
        if (cache := self.cache) and is_enabled():
            try:
                traced = FunctionType(self._traced, namespace, None, None, (self._runtime, *cells))
                return cache.run(traced, (), {})
            except LeftToPython as left:
                if left.why:
                    owner.retire(self.piece, left)
                    self.cache = None
        return self._run_native(owner.native(self.piece), namespace, cells)

    def _native_of(self, traced: FunctionType) -> Callable[[], Any]:
        code, cells = self.owner.native(self.piece), (traced.__closure__ or ())[1:]
        return functools.partial(self._run_native, code, traced.__globals__, cells)

    def _run_native(
        self, code: CodeType, namespace: dict[str, Any], cells: tuple[CellType, ...]
    ) -> Any:
        try:
            return FunctionType(code, namespace, None, None, (self.owner.cell, *cells))()
        except NameError as error:
            raise _as_in_its_function(error, code, self.owner.code) from error.__cause__


def _as_in_its_function(error: NameError, code: CodeType, function: CodeType) -> NameError:
    """To a piece the function's variables are free ones, for which Python has another error."""
    inner = error.__traceback__ and error.__traceback__.tb_next
    is_local = error.name in (*function.co_varnames, *function.co_cellvars)
    if not (is_local and inner and inner.tb_frame.f_code is code and inner.tb_next is None):
        return error
    text = f"cannot access local variable {error.name!r} where it is not associated with a value"
    return UnboundLocalError(text).with_traceback(inner)


def _unbound(target: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The function that calling `target` runs, and how to make such a target of another one."""
    kind = type(target)
    if kind is MethodType:
        return target.__func__, lambda function: MethodType(function, target.__self__)
    if kind is functools.partial:
        inner, bind = _unbound(target.func)
        return inner, lambda function: kind(bind(function), *target.args, **target.keywords)
    if kind is not FunctionType and is_users(kind):
        method = inspect.getattr_static(kind, "__call__", None)
        return method, lambda function: MethodType(function, target)
    return target, lambda function: function


def _reads_the_stack(code: CodeType) -> bool:
    """Pieces put frames between a function and its caller."""
    keywords = [name for c in code.co_consts if type(c) is tuple for name in c if type(name) is str]
    return not _STACK_READERS.isdisjoint([*code.co_names, *keywords])


def _compiled(cache: Cache) -> str:
    count = cache.trace_count
    return f"compiled, {count} program{'' if count == 1 else 's'}" if count else "not compiled yet"
