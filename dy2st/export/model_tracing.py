"""A trace of a model that is being saved, which starts from inputs and state of stated types."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from dy2st.export import numbers
from dy2st.export.carrying import Carried
from dy2st.export.layouts import Layout
from dy2st.function.tracing import Invocation, Tracing
from dy2st.host.expressions import Code, Source
from dy2st.ir.primitives.inputs import new_input
from dy2st.staging.records import TraceOptions
from dy2st.state.shadows import Input


class HostInput:
    """Marks an argument that is a NumPy array or a Python number, as JAX has no 64-bit arrays."""

    def __init__(self, name: str, array_type: jax.ShapeDtypeStruct) -> None:
        self.name, self.array_type = name, array_type


class ModelTracing(Tracing):
    """`parameters` are the labels of the arguments that the caller of a loaded model gives."""

    def __init__(
        self,
        invocation: Invocation,
        options: TraceOptions,
        host_inputs: Sequence[HostInput],
        parameters: Collection[str],
        layout: Layout,
        state_types: Sequence[jax.ShapeDtypeStruct],
    ) -> None:
        super().__init__(invocation, options)
        self._host_inputs, self._layout, self._state_types = host_inputs, layout, state_types
        self._parameters = {*parameters, *(given.name for given in host_inputs)}

    def _call(self) -> Any:
        for given in self._host_inputs:
            source, tracer = self._input(given.name, given.array_type, given)
            stand_in = numbers.host_value(tracer)
            self.trace.shadows.remember(stand_in, given, source, stand_in.parts())
        self.state = [self._input("the state", given, given)[1] for given in self._state_types]
        self.carried = Carried(self.trace, self._layout, self._parameters)
        self.carried.install(self.state)
        return super()._call()

    def _input(
        self, label: str, given: jax.ShapeDtypeStruct, real: object
    ) -> tuple[Source, jax.Array]:
        shadows = self.trace.shadows
        array_type = jax.core.ShapedArray(given.shape, given.dtype, weak_type=given.weak_type)
        tracer = new_input(self.trace.root.jax_trace, array_type, len(shadows.inputs))
        source = shadows.reads.define(Code("{}", real), label)
        shadows.inputs[source] = Input(source, tracer, real)
        return source, tracer
