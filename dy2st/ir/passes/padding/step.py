"""What a padding rule is given, and how rules are listed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from dy2st.errors import ConversionError
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.padding.buffers import Length
from dy2st.ir.passes.padding.lengths import Lengths, Padded
from dy2st.ir.sizes.polynomials import Unknown
from dy2st.ir.sizes.size import Dim, Shape, Size, original, room_for

F = TypeVar("F", bound=Callable[..., Any])


class NoRule(ConversionError):
    """An operation cannot be done on buffers. It reaches the user from a late derivative rule."""

    def __init__(self, equation: Equation) -> None:
        self.name: str = equation.primitive.name
        super().__init__(f"`{self.name}` cannot take an array whose size is known only at run time")
        self.equations = [equation]
        """The operation, and then the calls that it is in."""


def shape_of(atom: Atom) -> Shape:
    return tuple(map(original, getattr(atom.aval, "shape", ())))


@dataclass
class Step:
    """One equation. Its shapes are the true ones, while a rule's operands are buffers."""

    equation: Equation
    lengths: Lengths
    run: Callable[[Jaxpr, Sequence[Padded], Lengths], list[Padded]]
    """Pads an inner jaxpr, given its constants and inputs."""
    unknowns: frozenset[Unknown]
    scattered: frozenset[Size] = frozenset()
    """The sizes that are scattered in all operands and results that have them."""

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self.equation.params
        return params

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        return [shape_of(atom) for atom in self.equation.invars]

    @functools.cached_property
    def result_shapes(self) -> list[Shape]:
        return [shape_of(atom) for atom in self.equation.outvars]

    @property
    def shape(self) -> Shape:
        """That of the first result."""
        return self.result_shapes[0]

    @property
    def room(self) -> Shape:
        return room_for(self.shape)

    def length(self, dim: Dim) -> Length:
        return self.lengths.of(original(dim))

    def mask(self, buffer: Any, shape: Shape, axes: Iterable[int] | None = None) -> Any:
        return self.lengths.mask(Padded(buffer, self.scattered), shape, axes)

    def fill(self, buffer: Any, shape: Shape, value: Any, axes: Iterable[int] | None = None) -> Any:
        return self.lengths.fill(Padded(buffer, self.scattered), shape, value, axes)

    def seal(self, buffer: Any, shape: Shape) -> Any:
        return self.lengths.seal(Padded(buffer, self.scattered), shape)

    def bind(self, *operands: Any, **changes: Any) -> Any:
        primitive = self.equation.primitive
        return primitive.bind(*operands, **primitive.get_bind_params(self.params | changes))

    def require(self, condition: bool) -> None:
        if not condition:
            raise NoRule(self.equation)


def every_size(step: Step) -> Iterable[Dim]:
    return [dim for shape in (*step.shapes, *step.result_shapes) for dim in shape]


def no_size(step: Step) -> Iterable[Dim]:
    return ()


class Rule(NamedTuple):
    """How to pad one primitive."""

    apply: Callable[..., Any]
    """Takes the step and the operands. Its results are cut or lengthened to their room."""
    ordered: Callable[[Step], Iterable[Dim]] | None
    """The sizes along which positions matter. If None, operands and results are `Padded`."""
    seals: bool
    """Whether its results have to be sealed."""


class Rules(dict[str, Rule]):
    """The rules of one family of primitives, by name."""

    def add(
        self,
        names: str,
        ordered: Callable[[Step], Iterable[Dim]] | None = every_size,
        seals: bool = True,
    ) -> Callable[[F], F]:
        def register(apply: F) -> F:
            self.update(dict.fromkeys(names.split(), Rule(apply, ordered, seals)))
            return apply

        return register
