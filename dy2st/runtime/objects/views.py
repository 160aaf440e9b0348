"""Proxies that let rewritten code keep Python's own syntax for attributes and subscripts.

`obj.name = value` is rewritten to `view(obj).name = value`, so any target works where it did.
"""

from typing import Any

from dy2st.staging.trace import current
from dy2st.values import operations
from dy2st.values.operations import ARITHMETIC
from dy2st.values.plain import UNBOUND


def view(obj: Any) -> Any:
    return obj if current() is None else _View((obj,))


def updating(obj: Any) -> Any:
    """The same for the target of `+=` and its like."""
    return obj if current() is None else _Updating((obj,))


def _subject(proxy: Any) -> Any:
    return tuple.__getitem__(proxy, 0)


class _View(tuple[Any]):
    """Sends each attribute and subscript to the tables. As a tuple, it needs no attribute."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return operations.get_attribute(_subject(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        operations.set_attribute(_subject(self), name, value)

    def __delattr__(self, name: str) -> None:
        operations.set_attribute(_subject(self), name, UNBOUND)

    def __getitem__(self, index: Any) -> Any:
        return operations.get_item(_subject(self), index)

    def __setitem__(self, index: Any, value: Any) -> None:
        operations.set_item(_subject(self), index, value)

    def __delitem__(self, index: Any) -> None:
        operations.set_item(_subject(self), index, UNBOUND)


class _Updating(_View):
    """Wraps what it reads, so that the in-place operator reaches the tables too."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return _Operand(operations.get_attribute(_subject(self), name))

    def __getitem__(self, index: Any) -> Any:
        return _Operand(operations.get_item(_subject(self), index))


class _Operand:
    """The left side of an in-place operator."""

    def __init__(self, value: Any) -> None:
        self.value = value


for _symbol, _name in ARITHMETIC.items():
    setattr(
        _Operand,
        f"__i{_name}__",
        lambda self, other, symbol=_symbol + "=": operations.binary(symbol, self.value, other),
    )
