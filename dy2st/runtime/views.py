"""Proxies that let rewritten code keep Python's own syntax for attributes and subscripts.

`obj.name = value` is rewritten to `view(obj).name = value`, so any target works where it did.
"""

from typing import Any

from dy2st.runtime import attributes, items, operators
from dy2st.staging.trace import current
from dy2st.state.stand_ins import ARITHMETIC, UNBOUND


def view(obj: Any) -> Any:
    trace = current()
    return obj if trace is None else _View((trace, obj))


def updating(obj: Any) -> Any:
    """The same for the target of `+=` and its like."""
    trace = current()
    return obj if trace is None else _Updating((trace, obj))


def _parts(proxy: Any) -> tuple[Any, Any]:
    return tuple.__getitem__(proxy, 0), tuple.__getitem__(proxy, 1)


class _View(tuple[Any, Any]):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return attributes.get_attribute(*_parts(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes.set_attribute(*_parts(self), name, value)

    def __delattr__(self, name: str) -> None:
        attributes.set_attribute(*_parts(self), name, UNBOUND)

    def __getitem__(self, index: Any) -> Any:
        return items.get_item(*_parts(self), index)

    def __setitem__(self, index: Any, value: Any) -> None:
        items.set_item(*_parts(self), index, value)

    def __delitem__(self, index: Any) -> None:
        items.set_item(*_parts(self), index, UNBOUND)


class _Updating(_View):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return _Operand(attributes.get_attribute(*_parts(self), name))

    def __getitem__(self, index: Any) -> Any:
        return _Operand(items.get_item(*_parts(self), index))


class _Operand:
    def __init__(self, value: Any) -> None:
        self.value = value


for _symbol, _name in ARITHMETIC.items():
    setattr(
        _Operand,
        f"__i{_name}__",
        lambda self, other, symbol=_symbol + "=": operators.binary(symbol, self.value, other),
    )
