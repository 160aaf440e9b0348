"""A traced function: what regions and whole programs are kept as."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dy2st.ir import jaxprs, passes, widths
from dy2st.ir.jaxprs import ArrayType, Jaxpr
from dy2st.ir.passes.library_effects import mask_effects
from dy2st.ir.primitives.splice import splice, spread_out


@dataclass(eq=False)
class Graph:
    """To be replayed wherever it is needed, without running its Python again.

    Replayed into another graph it stays as it is. Anywhere else, as under `jit` or the user's own
    `grad`, it first goes through the passes, so that JAX sees only what JAX knows.
    """

    jaxpr: Jaxpr
    constants: list[Any]
    """The values that it closes over. They are the first inputs of `jaxpr`."""

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], *types: ArrayType) -> "Graph":
        jaxpr, constants = jaxprs.record(function, types, own=True)
        # A mark holds to the end of its own graph, so this cannot wait for the other passes.
        return cls(mask_effects(spread_out(jaxpr)), [*map(widths.released, constants)])

    def __call__(self, *inputs: Any, use: passes.Use = passes.Use.TRANSFORMED) -> list[Any]:
        jaxpr = self.jaxpr if jaxprs.is_recording() else passes.finished(self.jaxpr, use)
        return widths.run(jaxpr, *self.constants, *inputs)

    def splice(self, *inputs: Any) -> list[Any]:
        """A quicker replay, straight into a graph that `Graph.trace` is making."""
        return splice(self.jaxpr, *self.constants, *inputs)
