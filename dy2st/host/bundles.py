"""Joining a call's small NumPy values into one input, and cutting one output into such values.

See `ir/bundles.py`. Only a call that runs at once on the CPU does so.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dy2st.host.codegen import Namespace
from dy2st.ir import jaxprs, widths
from dy2st.ir.bundles import SLOT, WORD, fits_a_bundle, starts_of, with_bundles
from dy2st.ir.direct import Program
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import ArrayType


@dataclass(frozen=True)
class Bundles:
    """Which inputs and outputs of one program travel together, by their places."""

    inputs: Sequence[int]
    arrays: Sequence[int]
    """The inputs that are NumPy's own arrays, whose shapes and dtypes have guards."""
    outputs: Sequence[int]
    output_count: int

    @classmethod
    def plan(cls, graph: Graph, reals: Sequence[Any], are_read: Sequence[bool]) -> "Bundles | None":
        """`reals` are the inputs of the traced call. None if nothing would be gained."""
        invars, outvars = graph.jaxpr.invars[len(graph.constants) :], graph.jaxpr.outvars
        if any(map(jaxprs.is_ref, invars)):
            return None
        inputs = [
            place
            for place, (real, var) in enumerate(zip(reals, invars, strict=True))
            if fits_a_bundle(var, is_input=True) and _has_same_bits(real, var.aval)
        ]
        inputs.sort(key=lambda place: -invars[place].aval.dtype.itemsize)
        if len(inputs) == 1 and not widths.is_narrowed(invars[inputs[0]].aval.dtype):
            inputs = []
        outputs = [
            place
            for place, (is_read, atom) in enumerate(zip(are_read, outvars, strict=True))
            if is_read and fits_a_bundle(atom, is_input=False)
        ]
        outputs = outputs if outputs[1:] else []
        arrays = [place for place in inputs if type(reals[place]) is np.ndarray]
        return cls(inputs, arrays, outputs, len(outvars)) if inputs or outputs else None

    def around(self, graph: Graph, compile_graph: Callable[[Graph], Program]) -> Program:
        """A program of the graph's own inputs and outputs. Further outputs are flags to read."""
        types = jaxprs.types_of(graph.jaxpr.invars[len(graph.constants) :])
        results = jaxprs.types_of(graph.jaxpr.outvars)
        outputs = [*self.outputs, *range(self.output_count, len(results))] if self.outputs else []
        namespace = Namespace()
        quote = namespace.quote

        def as_bytes(place: int) -> str:
            if place in self.arrays:
                return f"i{place}.tobytes()"
            return f"{quote(np.asarray)}(i{place}, {quote(types[place].dtype)}).tobytes()"

        operands = [f"i{place}" for place in range(len(types)) if place not in self.inputs]
        if self.inputs:
            joined = f"b''.join([{', '.join(map(as_bytes, self.inputs))}])"
            operands.append(f"{quote(np.frombuffer)}({joined}, {quote(WORD)})")
        program = compile_graph(with_bundles(graph, self.inputs, outputs))
        run, parameters = f"{quote(program)}({', '.join(operands)})", range(len(types))
        body = _cutting(namespace, run, results, outputs) if outputs else [f"return {run}"]
        return namespace.define("bundled", (f"i{place}" for place in parameters), body)

    def apart(self, program: Program, types: Sequence[ArrayType]) -> Program:
        """For a call that is not bundled, whose inputs still need their copies and widths."""

        def with_copies(*inputs: Any) -> list[Any]:
            given = list(inputs)
            for place in self.inputs:
                given[place] = widths.exact(np.array(given[place]), types[place])
            return program(*given)

        return with_copies


def _has_same_bits(real: object, array_type: ArrayType) -> bool:
    """Whether it is the host's, and JAX would not round it."""
    is_on_host = isinstance(real, np.ndarray | np.generic | int | float)
    return is_on_host and np.asarray(real).dtype == array_type.dtype


def _cutting(
    namespace: Namespace, run: str, types: Sequence[ArrayType], outputs: Sequence[int]
) -> list[str]:
    quote, names = namespace.quote, [f"o{place}" for place in range(len(types))]
    others = [name for place, name in enumerate(names) if place not in outputs]
    for place, start in zip(outputs, starts_of([types[place] for place in outputs]), strict=True):
        shape, dtype = types[place].shape, types[place].dtype
        # A narrower item lies at the start of its slot.
        layout = shape, dtype, start * SLOT.itemsize, np.empty(shape, SLOT).strides
        names[place] = "{}({}, {}, memory, {}, {})".format(*map(quote, (np.ndarray, *layout)))
    return [
        f"[{', '.join([*others, 'bundle'])}] = {run}",
        "try: memory = memoryview(bundle)",
        "except BufferError: memory = None",  # It is on a mesh, or its program has failed.
        f"if memory is None: memory = {quote(np.asarray)}(bundle)",
        f"return [{', '.join(names)}]",
    ]
