"""The patterns of a `match` statement.

Each takes a subject and a continuation, which matches what is left and then binds the captures.
So a comparison with an array stages the rest under a `cond`, as `and` does.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dy2st.runtime.objects import tracking, variables
from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.iteration import unpack
from dy2st.runtime.objects.logic import both, either
from dy2st.runtime.objects.variables import Thunk
from dy2st.runtime.objects.views import view
from dy2st.staging.branches import split
from dy2st.staging.trace import current
from dy2st.values.choices import Choice
from dy2st.values.operations import binary
from dy2st.values.plain import UNBOUND

Captures = tuple[tuple[Thunk, Any], ...]
Then = Callable[[Captures], Any]

_MATCHES_SELF = 1 << 22
_SEQUENCE, _MAPPING = 1 << 5, 1 << 6


def matches(subject: Any, pattern: "Pattern") -> Any:
    def bind(captures: Captures) -> bool:
        for target, value in captures:
            variables.assign(target, value)
        return True

    return _match(pattern, subject, (), bind)


def _match(pattern: "Pattern", subject: Any, captures: Captures, then: Then) -> Any:
    trace = current()
    if trace and isinstance(subject, Choice):
        return split(trace, subject, lambda option: pattern.match(option, captures, then))
    return pattern.match(subject, captures, then)


def _match_all(pairs: Sequence[tuple["Pattern", Any]], captures: Captures, then: Then) -> Any:
    if not pairs:
        return then(captures)
    return _match(*pairs[0], captures, lambda more: _match_all(pairs[1:], more, then))


class Pattern(abc.ABC):
    """One pattern of a `case`."""

    @abc.abstractmethod
    def match(self, subject: Any, captures: Captures, then: Then) -> Any: ...


@dataclass
class Equal(Pattern):
    """`case 1:`, `case Color.RED:`"""

    value: Thunk

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        return both(lambda: binary("==", subject, self.value()), lambda: then(captures))


@dataclass
class Identical(Pattern):
    """`case None:`"""

    value: Any

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        return both(lambda: binary("is", subject, self.value), lambda: then(captures))


@dataclass
class AsName(Pattern):
    """`case name:`, `case inner as name:`, and with no target, `case _:`"""

    target: Thunk | None
    inner: Pattern | None = None

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        captures = (*captures, (self.target, subject)) if self.target else captures
        return self.inner.match(subject, captures, then) if self.inner else then(captures)


class Star(AsName):
    """The `*rest` of a sequence pattern."""

    pass


@dataclass
class AnyOf(Pattern):
    """`case a | b:`"""

    options: Sequence[Pattern]

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        return either(*(lambda p=p: p.match(subject, captures, then) for p in self.options))


@dataclass
class Items(Pattern):
    """`case [a, b]:`"""

    patterns: Sequence[Pattern]

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        if not type(subject).__flags__ & _SEQUENCE:
            return False
        patterns = list(self.patterns)
        star = next((i for i, p in enumerate(patterns) if isinstance(p, Star)), None)
        if star == 0 and len(patterns) == 1 and _is_wildcard(patterns[0]):
            return then(captures)
        size, fixed = callee(len)(subject), len(patterns) - (star is not None)
        if size < fixed or (star is None and size != fixed):
            return False
        if all(map(_is_wildcard, patterns)):
            return then(captures)
        if star is not None and _is_wildcard(patterns[star]):  # Spare a long sequence.
            positions = [*range(star), None, *range(size - fixed + star, size)]
            wanted = [
                (p, i) for p, i in zip(patterns, positions, strict=True) if not _is_wildcard(p)
            ]
            return _match_all([(p, view(subject)[i]) for p, i in wanted], captures, then)
        values = [*unpack(subject)]
        if star is not None:
            end = size - fixed + star
            values[star:end] = [tracking.new(values[star:end])]
        return _match_all(list(zip(patterns, values, strict=True)), captures, then)


def _is_wildcard(pattern: Pattern) -> bool:
    return isinstance(pattern, AsName) and not pattern.target and not pattern.inner


@dataclass
class Keys(Pattern):
    """`case {"key": a, **rest}:`"""

    keys: Thunk
    patterns: Sequence[Pattern]
    rest: Thunk | None

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        if not type(subject).__flags__ & _MAPPING:
            return False
        if self.patterns and callee(len)(subject) < len(self.patterns):
            return False
        found: dict[Any, Any] = {}
        missing = object()
        for key in self.keys():
            if key in found:
                raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
            found[key] = callee(view(subject).get)(key, missing)
            if found[key] is missing:
                return False
        if self.rest:
            rest = {k: v for k, v in {**tracking.mapping(subject)}.items() if k not in found}
            captures = (*captures, (self.rest, tracking.new(rest)))
        return _match_all(list(zip(self.patterns, found.values(), strict=True)), captures, then)


@dataclass
class Instance(Pattern):
    """`case Point(a, y=b):`"""

    cls: Thunk
    patterns: Sequence[Pattern]
    keywords: tuple[str, ...]

    def match(self, subject: Any, captures: Captures, then: Then) -> Any:
        cls = self.cls()
        if not isinstance(cls, type):
            raise TypeError("called match pattern must be a class")
        if not callee(isinstance)(subject, cls):
            return False
        names = [*_positional_names(cls, len(self.patterns) - len(self.keywords)), *self.keywords]
        values = []
        for index, name in enumerate(names):
            if name in names[:index]:
                raise TypeError(
                    f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}"
                )
            values.append(subject if name is None else callee(getattr)(subject, name, _ABSENT))
            if values[-1] is _ABSENT:
                return False
        return _match_all(list(zip(self.patterns, values, strict=True)), captures, then)


_ABSENT = object()


def _positional_names(cls: type, count: int) -> list[str | None]:
    """None stands for the subject itself, as in `case int(n)`."""
    names: Any = getattr(cls, "__match_args__", UNBOUND) if count else ()
    if names is UNBOUND:
        names = [None] if cls.__flags__ & _MATCHES_SELF else []
    elif type(names) is not tuple:
        raise TypeError(
            f"{cls.__name__}.__match_args__ must be a tuple (got {type(names).__name__})"
        )
    elif wrong := [name for name in names[:count] if type(name) is not str]:
        raise TypeError(f"__match_args__ elements must be strings (got {type(wrong[0]).__name__})")
    if count > len(names):
        accepted = f"{len(names)} positional sub-pattern{'' if len(names) == 1 else 's'}"
        raise TypeError(f"{cls.__name__}() accepts {accepted} ({count} given)")
    return list(names[:count])
