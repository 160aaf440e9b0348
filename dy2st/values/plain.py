"""Values that a trace uses as they are."""

import array

BUFFERS = (bytearray, memoryview, array.array)
"""Memory whose changes no journal sees."""
NUMBERS = (bool, int, float, complex)
PLAIN: frozenset[type] = frozenset({*NUMBERS, str, bytes, type(None), type(...), range})
"""The types that have no parts and never change."""


class Marker:
    """A constant that equals only itself."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __deepcopy__(self, memo: object) -> "Marker":
        return self

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("UNBOUND")
"""The value of a variable, attribute or key that is not there."""


class OnlyWhileTracing:
    """A base for the runtime's own objects that the user's code can hold, but cannot keep."""
