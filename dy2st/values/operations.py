"""Python's operations, each as a table of rules for the kinds of value that it meets in a trace.

Callers use only the tables, and a kind of value fills in the rules that it needs:

    @operations.length.rule(Matrix, Rank.ARRAY)
    def _rows(trace, matrix):
        return matrix.shape[0]

The rules that fit an operand are tried from the highest `Rank` down, until one does not return
`DECLINED`. With no trace active, each operation does just what Python does.
"""

import enum
import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import UnionType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from dy2st.values.plain import UNBOUND, Marker

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

active: ContextVar[Any] = ContextVar("dy2st_trace", default=None)
"""The running trace, which each rule is given first."""
DECLINED = Marker("DECLINED")


class Rank(enum.IntEnum):
    """Whose rule comes first where kinds meet. In `numpy_array + number`, the array's does."""

    PLAIN = 130
    CHOICE = 120
    """Each option is tried in turn, so no other rule meets one."""
    IDENTITY = 110
    """Questions about a value itself, such as `is` and `np.isscalar`."""
    USERS = 100
    """The user's own methods."""
    BOUNDED = 90
    FREE_SIZE = 80
    NUMPY = 70
    TEXT = 60
    EXACT = 50
    NUMBER = 40
    ARRAY = 30
    CONTAINER = 20
    STAND_IN = 10
    """What a stand-in has no rule for is eager mode's error, or is refused."""
    OBJECT = 0


Kinds = type | UnionType | tuple[type, ...]
Subjects = Callable[[Args], Iterable[object]]
FIRST: Subjects = operator.itemgetter(slice(1))
FIRST_TWO: Subjects = operator.itemgetter(slice(2))
_AFTER_FIRST: Subjects = operator.itemgetter(slice(1, None))


class _Rule(NamedTuple):
    """One row of a table."""

    kinds: Kinds
    rank: int
    subjects: Subjects
    apply: Callable[..., Any]


class Operation(Generic[P, R]):
    """One table. `subjects` picks, from the arguments, the operands whose kinds select rules."""

    def __init__(self, python: Callable[P, R], subjects: Subjects = FIRST) -> None:
        self._python, self._subjects = python, subjects
        self._rules: list[_Rule] = []
        self._afterwards: Callable[..., None] | None = None

    def rule(self, kinds: Kinds, rank: int, subjects: Subjects | None = None) -> Callable[[F], F]:
        def register(apply: F) -> F:
            self._rules.append(_Rule(kinds, rank, subjects or self._subjects, apply))
            self._rules.sort(key=lambda rule: -rule.rank)
            return apply

        return register

    def afterwards(self, note: Callable[..., None]) -> None:
        """Has `note` called with the trace, the result of any rule, and the arguments."""
        self._afterwards = note

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        trace = active.get()
        for kinds, _, subjects, apply in () if trace is None else self._rules:
            for subject in subjects(args):
                if issubclass(type(subject), kinds):
                    if (result := apply(trace, *args)) is not DECLINED:
                        if self._afterwards:
                            self._afterwards(trace, result, *args)
                        return result  # type: ignore[no-any-return]
                    break
        return self._python(*args, **kwargs)


ARITHMETIC = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "@": "matmul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "<<": "lshift",
    ">>": "rshift",
    "|": "or",
    "^": "xor",
    "&": "and",
}
DIVISIONS = ("/", "//", "%")
ORDERINGS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
UNARY = {"-": "neg", "+": "pos", "~": "invert", "abs": "abs"}
METHOD_NAMES = ARITHMETIC | ORDERINGS | {s + "=": "i" + name for s, name in ARITHMETIC.items()}
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in METHOD_NAMES.items()},
    "is": operator.is_,
    "is not": operator.is_not,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
}
UNARY_OPERATORS = {symbol: getattr(operator, f"__{name}__") for symbol, name in UNARY.items()}


def not_in_place(symbol: str) -> str:
    """`+` for `+=`."""
    return symbol if symbol in ORDERINGS else symbol.removesuffix("=")


def _get_attribute(obj: Any, name: str) -> Any:
    return getattr(obj, name)


def _set_attribute(obj: Any, name: str, value: Any) -> None:
    delattr(obj, name) if value is UNBOUND else setattr(obj, name, value)


def _get_item(obj: Any, index: Any) -> Any:
    return obj[index]


def _set_item(obj: Any, index: Any, value: Any) -> None:
    operator.delitem(obj, index) if value is UNBOUND else operator.setitem(obj, index, value)


def _contains(container: Any, item: Any) -> Any:
    return item in container


def _binary(symbol: str, left: Any, right: Any) -> Any:
    return OPERATORS[symbol](left, right)


def _unary(symbol: str, value: Any) -> Any:
    return UNARY_OPERATORS[symbol](value)


def _truth(value: Any) -> Any:
    return bool(value)


def _length(value: Any) -> Any:
    return len(value)


def _iterate(value: Iterable[Any]) -> Iterator[Any]:
    return iter(value)


def _convert(kind: Callable[[Any], Any], value: Any) -> Any:
    return kind(value)


def _call(function: Any, args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


def _no_rule(*operands: Any) -> Any:
    return DECLINED


get_attribute = Operation(_get_attribute)
set_attribute = Operation(_set_attribute)
"""With `UNBOUND` it deletes, and so does `set_item`."""
get_item = Operation(_get_item)
set_item = Operation(_set_item)
contains = Operation(_contains)
binary = Operation(_binary, _AFTER_FIRST)
unary = Operation(_unary, _AFTER_FIRST)
truth = Operation(_truth)
"""Gives a Python boolean, or one that is not known yet: a 0-d tracer or an `ExactPerTrip`."""
length = Operation(_length)
iterate: Operation[[Any], Iterator[Any]] = Operation(_iterate)
convert = Operation(_convert, _AFTER_FIRST)
"""`int`, `float`, `complex` and `operator.index`."""
call = Operation(_call)
"""By the kind of what is called."""
call_with = Operation(_no_rule, lambda args: (args[0], *args[1], *args[2].values()))
"""`(function, args, kwargs)` for a pure function that is not converted, by the kinds of all three.
It may give `DECLINED`."""
by_position = Operation(_no_rule)
"""An `Indexed` view of an iterable, through which a loop can be staged, or `DECLINED`."""
