"""Checking many like objects, such as a model's layers, all at once.

Each step is made for all of them before the next, by built-in functions that go through a list:

    k1 = [*map(attrgetter("kernel"), k0)]
    if not all(map(is_, map(type, k1), repeat(Param))): return MISS

That takes less time to run than a line for each, and much less for Python to compile.
"""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from dy2st.host.codegen import Namespace
from dy2st.host.expressions import Code, Constant, Guard, Source, Step

FEWEST, _DEEPEST = 16, 50
_READ = re.compile(r"x(\.\w+|\[a\d+\])+")
"""Steps that only look something up, and so may be made sooner."""


class _Unary(NamedTuple):
    """A step that needs one source, `x` in its text. Its `constants` are `a0`, `a1`, ..."""

    step: Step
    text: str
    constants: list[object]


class _Column(NamedTuple):
    """The text of an iterable with a value for each member, or else of the one that they share."""

    text: str
    is_list: bool


def _text_of(code: Code, sources: set[Source], constants: list[object]) -> str:
    names = []
    for operand in code.operands:
        if type(operand) is Source:
            sources.add(operand)
            names.append("x")
        elif type(operand) is Code:
            names.append(_text_of(operand, sources, constants))
        else:
            assert isinstance(operand, Constant)
            names.append(f"a{len(constants)}")
            constants.append(operand.value)
    return code.template.format(*names)


class Columns:
    """Takes over those of a fast call's steps that it can."""

    def __init__(self, namespace: Namespace, steps: Sequence[Step]) -> None:
        self._quote, self._names = namespace.quote, (f"k{n}" for n in itertools.count())
        self._children: dict[Source, list[_Unary]] = {}
        self._outlines: dict[Hashable, int] = {}
        self.steps, self.taken = steps, set[Step]()
        self.blocks: dict[Step, list[str]] = {}
        """The lines that stand for the taken steps, by the first step that they replace."""
        self._sources: dict[Step, list[tuple[str, list[Source]]]] = {}
        """For each block, the sources whose values are in each of its lists."""
        depths: dict[Step, int] = {}
        for step in steps if len(steps) >= FEWEST else ():
            sources, constants = set[Source](), list[object]()
            text = _text_of(step.code, sources, constants)
            if len(sources) == 1 and (type(step) is Guard or _READ.fullmatch(text)):
                depths[step] = depths.get(parent := sources.pop(), 0) + 1
                if depths[step] <= _DEEPEST:
                    self._children.setdefault(parent, []).append(_Unary(step, text, constants))
        for parent, children in self._children.items():
            if len(children) >= FEWEST and parent not in self.taken:
                self._take_like_children(parent, children)

    def lines(self, first: Step, needed: Container[Step]) -> list[str]:
        """A block, after which the sources that are `needed` have their variables."""
        return self.blocks[first] + [
            f"[{', '.join(s.name if s in needed else '_' for s in sources)}] = {name}"
            for name, sources in self._sources[first]
            if any(source in needed for source in sources)
        ]

    def _outline(self, child: _Unary) -> int:
        """Equal for steps whose further steps are the same but for their constants."""
        further = self._children.get(child.step, ()) if type(child.step) is Source else ()
        key = child.text, type(child.step) is Guard, *map(self._outline, further)
        return self._outlines.setdefault(key, len(self._outlines))

    def _take_like_children(self, parent: Source, children: list[_Unary]) -> None:
        groups: dict[int, list[_Unary]] = {}
        for child in children:
            if type(child.step) is Source:
                groups.setdefault(self._outline(child), []).append(child)
        for group in (group for group in groups.values() if len(group) >= FEWEST):
            self._lines = self.blocks[group[0].step] = []
            self._members = self._sources[group[0].step] = []
            self._lists: dict[str, str] = {}
            self._take(group, _Column(parent.name, is_list=False))

    def _take(self, group: Sequence[_Unary], parent: _Column) -> None:
        """Write one step of each member, and all that follow from those."""
        self.taken.update(child.step for child in group)
        names = {"x": parent}
        for place, values in enumerate(zip(*(child.constants for child in group), strict=True)):
            is_list = not all(map(operator.is_, values, itertools.repeat(values[0])))
            names[f"a{place}"] = _Column(self._quote([*values] if is_list else values[0]), is_list)
        sources = [child.step for child in group if type(child.step) is Source]
        if not sources:
            self._lines.append(
                f"if not ({self._test(group[0].text, names, len(group))}): return MISS"
            )
            return
        column = self._value(_parsed(group[0].text), names) or self._each(group[0].text, names)
        column = self._listed(column)
        self._members.append((column.text, sources))
        for further in zip(*(self._children.get(source, ()) for source in sources), strict=True):
            self._take(further, column)

    def _listed(self, column: _Column) -> _Column:
        if not column.text.isidentifier():
            if column.text not in self._lists:
                self._lists[column.text] = name = next(self._names)
                self._lines.append(f"{name} = [*{column.text}]")
            return _Column(self._lists[column.text], True)
        return column

    def _mapped(self, function: str, *operands: _Column) -> _Column:
        if not any(operand.is_list for operand in operands):
            return _Column(f"{function}({', '.join(o.text for o in operands)})", False)
        repeat = self._quote(itertools.repeat)
        texts = (o.text if o.is_list else f"{repeat}({o.text})" for o in operands)
        return _Column(f"map({function}, {', '.join(texts)})", True)

    def _value(self, node: ast.expr, names: dict[str, _Column]) -> _Column | None:
        """None if no built-in function computes it."""
        match node:
            case ast.Name(id=name):
                return names.get(name, _Column(name, False))
            case ast.Attribute(value=holder, attr=name) if column := self._value(holder, names):
                column = self._mapped(self._quote(_attribute_getter(name)), column)
                return self._listed(column) if column.is_list else column
            case ast.Subscript(value=holder, slice=ast.Name(id=key)):
                column = self._value(holder, names)
                return column and self._mapped(self._quote(operator.getitem), column, names[key])
            case ast.Call(func=ast.Name() as function, args=[argument], keywords=[]):
                callee, column = self._value(function, names), self._value(argument, names)
                if callee and column and not callee.is_list:
                    return self._mapped(callee.text, column)
        return None

    def _each(self, text: str, names: dict[str, _Column]) -> _Column:
        return self._mapped(f"lambda {', '.join(names)}: {text}", *names.values())

    def _test(self, text: str, names: dict[str, _Column], count: int) -> str:
        node, exact = _parsed(text), f"all({self._each(text, names).text})"
        is_either = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or)
        match node.values[0] if is_either else node:  # type: ignore[attr-defined]
            case ast.Compare(left=left, ops=[ast.Is() | ast.Eq() as how], comparators=[right]):
                sides = self._value(left, names), self._value(right, names)
                if sides[0] and sides[1] and sides[0].is_list:
                    quick = self._compared(sides[0], sides[1], type(how) is ast.Is, count)
                    return f"{quick} or {exact}" if is_either else quick
        return exact

    def _compared(self, left: _Column, right: _Column, by_identity: bool, count: int) -> str:
        if by_identity:
            return f"all({self._mapped(self._quote(operator.is_), left, right).text})"
        if not right.is_list:
            return f"{self._quote(operator.countOf)}({left.text}, {right.text}) == {count}"
        return f"[*{left.text}] == [*{right.text}]"


_attribute_getter = functools.cache(operator.attrgetter)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
