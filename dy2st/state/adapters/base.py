"""The interface through which all of dy2st takes objects apart and puts them together."""

from collections.abc import Callable
from typing import Any, NamedTuple

Contents = dict[Any, Any]
Quote = Callable[[Any], str]
"""Gives a name under which generated code can refer to an object."""


class Attribute(NamedTuple):
    """A key of `Contents` that is an attribute. Any other key is an item."""

    name: str


class Adapter:
    """One kind of object, seen as a *layout*, which never changes, and keyed *contents*.

    No method may run the user's code.
    """

    mutable = True

    def layout(self, obj: Any) -> Any:
        return type(obj)

    def read(self, obj: Any) -> Contents:
        raise NotImplementedError

    def create(self, layout: Any, contents: Contents) -> Any:
        """A new object. A mutable one may be made empty and then written, to allow cycles."""
        raise NotImplementedError

    def write(self, obj: Any, contents: Contents) -> None:
        """Replace all contents."""
        raise NotImplementedError

    def read_code(self, obj: Any, name: str, key: Any, quote: Quote) -> str:
        """An expression for one value of the object called `name`."""
        return f"{quote(self.read)}({name})[{quote(key)}]"

    def write_code(self, obj: Any, name: str, key: Any, quote: Quote) -> str | None:
        """A statement that stores the value `{}`, if there is a faster one than calling `put`."""
        return None

    def put(self, obj: Any, key: Any, value: Any) -> None:
        """Store one value, or remove it if it is `UNBOUND`."""
        raise NotImplementedError

    def keys_guard(self, obj: Any, name: str, quote: Quote) -> str | None:
        """An expression that is true while the object has the keys that it has now."""
        return f"list({quote(self.read)}({name})) == {quote(list(self.read(obj)))}"

    def prepare_for_library(self, obj: Any) -> None:
        """Called on a trace's own object before its library works on it."""

    def accepts_tracers(self, obj: Any) -> bool:
        """Whether the object belongs to the caller's transformation, and so cannot leak it."""
        return False
