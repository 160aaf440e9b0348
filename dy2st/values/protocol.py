"""What every kind of traced value can say of itself.

A *stand-in* takes the place of a value that Python would have at run time, and that is not a JAX
array: a Python number computed from arrays, a NumPy array, a string built from them. JAX's own
tracers stand for JAX arrays.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, Protocol, Self

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Form
from dy2st.values import operations
from dy2st.values.operations import ARITHMETIC, ORDERINGS, UNARY

Contents = dict[Any, Any]
"""The parts of a value, by key."""


class Examples(Protocol):
    """Makes up eager values, on which Python or NumPy can be asked what it would do."""

    fill: int
    """What each made-up number and element is."""

    def of(self, value: object, fill: int | None = None) -> Any: ...


class Forms(Protocol):
    """Describes to the host how to rebuild values from what the program gives back."""

    is_piece: bool
    """Whether the function itself goes on in Python, and so needs exactly the eager types."""

    def of(self, value: object) -> Form: ...

    def plain(self, value: object) -> Form:
        """For an operand of Python code on the host, which cannot take a tracer."""

    def array(self, array: jax.Array) -> Form: ...

    def parts(self, value: object) -> Contents:
        """Those of a value that can change, as they are where the program ends."""


class StandIn:
    """The base of all kinds. What can be done with one is in the tables of `operations`.

    Rewritten code never applies Python's own operators to a stand-in. Library code may, and is
    then led to the same tables, or refused.
    """

    __slots__ = ()
    __array_priority__ = 1000
    __array_ufunc__ = None

    @property
    def eager_type(self) -> type:
        """The type that the value has in eager mode."""
        raise NotImplementedError

    def example(self, examples: Examples) -> Any:
        """An eager value of the same type and shape. It must not share memory with another."""
        return self.concrete()

    def on_host(self, forms: Forms) -> Form:
        """How the host rebuilds it."""
        return forms.of(self.concrete())

    def for_library(self) -> Any:
        """What a library that computes with arrays is given for it."""
        return self.concrete()

    def concrete(self) -> Any:
        """The real Python value, for code that can take nothing else."""
        raise Refusal(Reason.NEEDS_VALUE, "this operation")

    def __bool__(self) -> bool:
        return bool(self.concrete())

    def __index__(self) -> int:
        return operator.index(self.concrete())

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.concrete(), dtype)

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __copy__(self) -> Any:
        return self


class Compound(StandIn):
    """A stand-in that holds arrays or other values, and so can cross a branch or a loop.

    Two of one class and `layout` merge part by part.
    """

    __slots__ = ()
    is_mutable: ClassVar[bool] = False

    def layout(self) -> Hashable:
        """All that it is besides its parts."""
        return None

    def parts(self) -> Contents:
        raise NotImplementedError

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        """A mutable one may be given no parts at first, and then `set_parts`."""
        raise NotImplementedError

    def set_parts(self, parts: Contents) -> None:
        raise NotImplementedError


class Subscriptable(StandIn):
    """Adds what library code does with a sequence or an array."""

    __slots__ = ()

    def __getitem__(self, index: object) -> Any:
        return _through(operations.get_item, self, index)

    def __setitem__(self, index: object, value: object) -> None:
        _through(operations.set_item, self, index, value)

    def __len__(self) -> int:
        return operator.index(_through(operations.length, self))

    def __iter__(self) -> Iterator[Any]:
        yield from _through(operations.iterate, self)


def _through(operation: Callable[..., Any], *operands: object) -> Any:
    if operations.active.get() is None:  # Python's own operation would lead back here.
        operands = tuple(v.concrete() if isinstance(v, StandIn) else v for v in operands)
    return operation(*operands)


def _route(method: str, operation: Callable[..., Any], symbol: str, order: int = 1) -> None:
    def routed(*operands: object) -> Any:
        return _through(operation, symbol, *operands[::order])

    setattr(StandIn, f"__{method}__", routed)


for _symbol, _name in ARITHMETIC.items():
    _route(_name, operations.binary, _symbol)
    _route("r" + _name, operations.binary, _symbol, order=-1)
    _route("i" + _name, operations.binary, _symbol + "=")
for _symbol, _name in ORDERINGS.items():
    _route(_name, operations.binary, _symbol)
for _symbol, _name in UNARY.items():
    _route(_name, operations.unary, _symbol)
