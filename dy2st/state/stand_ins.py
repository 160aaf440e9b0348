"""Values that exist only during a trace, in place of what Python would have at run time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import is_free

NUMBERS = (bool, int, float, complex)
PLAIN: frozenset[type] = frozenset({*NUMBERS, str, bytes, type(None), type(...), range})


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("UNBOUND")
"""The value of a variable, attribute or key that is not there."""


class StandIn:
    """Rewritten code never applies an operator to a stand-in. Library code may, and is then led
    back to the same runtime functions, or refused."""

    __slots__ = ()
    __array_priority__ = 1000
    __array_ufunc__ = None

    interpret: ClassVar[Callable[..., Any]]
    """Set by the runtime: `interpret(name, *operands)`, where `name` is a hook's."""

    def concrete(self) -> Any:
        """The real Python value, for code that can take nothing else."""
        raise Refusal(Reason.NEEDS_VALUE, "this operation")

    def __bool__(self) -> bool:
        return bool(self.concrete())

    def __index__(self) -> int:
        return int(self.concrete().__index__())

    def __int__(self) -> int:
        return int(self.concrete())

    def __float__(self) -> float:
        return float(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __str__(self) -> str:
        return str(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete(), dtype)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __copy__(self) -> Any:
        return self


def _route(method: str, *prefix: str, reflected: bool = False) -> None:
    def routed(*operands: Any) -> Any:
        return StandIn.interpret(*prefix, *(operands[::-1] if reflected else operands))

    setattr(StandIn, f"__{method}__", routed)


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
ORDERINGS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
UNARY = {"-": "neg", "+": "pos", "~": "invert", "abs": "abs"}

for _symbol, _name in ARITHMETIC.items():
    _route(_name, "binary", _symbol)
    _route("r" + _name, "binary", _symbol, reflected=True)
    _route("i" + _name, "binary", _symbol + "=")
for _symbol, _name in ORDERINGS.items():
    _route(_name, "binary", _symbol)
for _symbol, _name in UNARY.items():
    _route(_name, "unary", _symbol)


class Lazy(StandIn):
    """An item of a container that costs something, a guard or an equation, only once it is read."""

    __slots__ = ("value",)
    value: Any

    def compute(self) -> Any:
        raise NotImplementedError

    def concrete(self) -> Any:
        return force(self)


def force(value: Any) -> Any:
    if not isinstance(value, Lazy):
        return value
    if not hasattr(value, "value"):
        value.value = value.compute()
    return value.value


def peek(value: Any) -> Any:
    """Like `force`, but leaves alone what has not been read."""
    return getattr(value, "value", value) if isinstance(value, Lazy) else value


def same(a: Any, b: Any) -> bool:
    """Whether two values are certain to be interchangeable."""
    if a is b:
        return True
    a, b = peek(a), peek(b)
    if type(a) is not type(b) or type(a) not in PLAIN:
        return a is b or (is_free(a) and is_free(b) and a == b)
    return repr(a) == repr(b) if type(a) in (float, complex) else bool(a == b)


class Symbol(StandIn):
    """An exact Python value that differs between calls or trips, but depends on no array."""

    sample: Any
    """One of its values. All have the same type."""

    def staged(self) -> Any:
        """The value as a 0-d array."""
        raise NotImplementedError


class Choice(StandIn):
    """One of several values that cannot be one array: `options[tag]`."""

    def __init__(self, tag: Any, options: Sequence[Any]) -> None:
        self.tag, self.options = tag, tuple(options)

    def concrete(self) -> Any:
        raise Refusal(Reason.UNKNOWN_CONTENTS, "a value handed to a library")


def may_be_missing(value: Any) -> bool:
    return isinstance(value, Choice) and any(option is UNBOUND for option in value.options)


class Deferred(StandIn):
    """A value that only the host can compute from arrays, such as text: `function(*args)`."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kind: type = str) -> None:
        self.function, self.args, self.kind = function, tuple(args), kind

    def concrete(self) -> Any:
        raise Refusal(Reason.NEEDS_VALUE, f"using a {self.kind.__name__} built from arrays")


class Tail(StandIn):
    """The last item of a list, standing for any number of them: `buffer[:length]`."""

    def __init__(self, buffer: Any, length: Any, flavour: Any = None, grows: bool = False) -> None:
        self.buffer, self.length, self.flavour, self.grows = buffer, length, flavour, grows

    @property
    def options(self) -> tuple[Any, ...]:
        """The constructor's arguments that are no arrays."""
        return self.flavour, self.grows


class TupleTail(Tail):
    """The same for items that are tuples of one `kind`: a tail for each of their parts."""

    def __init__(self, kind: type, columns: Sequence[Tail]) -> None:
        self.kind, self.columns, self.length = kind, tuple(columns), columns[0].length

    def __getattr__(self, name: str) -> Any:
        if name in ("buffer", "flavour"):  # What needs them is not done for tuples.
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a list of tuples")
        raise AttributeError(name)


class Cut(Tail):
    """`buffer` cut to `length` along `axis`: an array whose shape is known only on the host.

    If it has an `empty` dtype, then with no items it is `array([], empty)`. If it has a `numpy`
    dtype, it is a NumPy array.
    """

    def __init__(self, buffer: Any, length: Any, axis: int, empty: Any, numpy: Any = None) -> None:
        super().__init__(buffer, length)
        self.axis, self.empty, self.numpy = axis, empty, numpy

    @property
    def options(self) -> tuple[Any, ...]:
        return self.axis, self.empty, self.numpy

    def concrete(self) -> Any:
        raise Refusal(Reason.NEEDS_VALUE, "this use of the stack of a list that arrays grew")


class NumpyArray(StandIn):
    """A NumPy array. It is mutable, but its `data`, a tracer or an `ndarray`, is only replaced."""

    data: Any
    dtype: np.dtype[Any]

    def concrete(self) -> Any:
        return self.data if isinstance(self.data, np.ndarray) else super().concrete()

    def __copy__(self) -> Any:
        return StandIn.interpret("new", NumpyBuffer(self.data, self.dtype))

    def __jax_array__(self) -> Any:
        return self.data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("data", "dtype"):
            raise AttributeError(name)
        return StandIn.interpret("get_attribute", self, name)

    def __getitem__(self, index: Any) -> Any:
        return StandIn.interpret("get_item", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        StandIn.interpret("set_item", self, index, value)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class NumpyBuffer(NumpyArray):
    """A NumPy array that owns its data."""

    def __init__(self, data: Any, dtype: np.dtype[Any], writable: bool = True) -> None:
        self.data, self.dtype, self.writable = data, dtype, writable


class NumpyView(NumpyArray):
    """Some elements of a buffer: `select(base.data, *indices)`."""

    def __init__(self, base: NumpyArray, select: Callable[..., Any], indices: Any) -> None:
        self.base, self.select, self.indices = base, select, indices
        self.dtype = base.dtype

    @property
    def data(self) -> Any:
        return StandIn.interpret("view_data", self)
