"""A second form of a program, for the calls that no transformation is around.

Nothing will differentiate, batch or export it, so it can do without gates. On one CPU device its
small loops become single kernels, Ctrl-C stops those that might never end, and calls to the host
do not slow its dispatch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from dy2st.ir import interrupts, jaxprs, paths
from dy2st.ir.arrays import item_of
from dy2st.ir.cpu_options import cpu_options
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import is_eager
from dy2st.ir.passes import Use
from dy2st.ir.passes.hot_spots import is_long
from dy2st.ir.passes.kernels import LOOPS
from dy2st.ir.passes.lent_inputs import Lent, with_loans
from dy2st.ir.passes.optimistic import gains_from_optimism, optimistic
from dy2st.ir.passes.stoppable import may_never_end, stoppable
from dy2st.ir.primitives import awaited
from dy2st.ir.primitives.host_call import keeps_order_on_one_device
from dy2st.ir.primitives.host_function import host_function_p

Program = Callable[..., list[Any]]


def fastest(
    graph: Graph,
    jit: Callable[..., Any],
    general: Program,
    donates: bool,
    before_rerun: Callable[[Sequence[Any]], None] = lambda _: None,
    borrows: bool = False,
    cpu: Any = None,
) -> Program:
    """Wrap `general`, which is `jit(graph)`. What `jit` makes must pass on any further input.

    `before_rerun` is given the inputs of a run that has to be made again, to skip its effects.
    If it `borrows`, some inputs of a direct call are `Lent`. With a `cpu` device, a direct
    call runs on that and not on JAX's default one.
    """
    body = list(jaxprs.equations(graph.jaxpr))
    is_on_cpu = bool(cpu) or jax.default_backend() == "cpu"
    is_awaited = is_on_cpu and keeps_order_on_one_device(graph.jaxpr)
    has_control = any(e.primitive.name in LOOPS or paths.is_mark(e) for e in body)
    has_long_work = is_on_cpu and any(map(is_long, body))
    if not (is_awaited or borrows or has_control or has_long_work or cpu):
        return general

    jit = functools.partial(jit, compiler_options=cpu_options(graph.jaxpr) if is_on_cpu else None)

    def compiled(jaxpr: jaxprs.Jaxpr) -> Program:
        form = Graph(jaxpr, graph.constants)
        if not is_awaited:
            return _Direct(form, jit, is_on_cpu)
        staged = _Direct(form, lambda replay: jit(functools.partial(awaited.stage, replay)), True)
        return functools.partial(awaited.call, staged)

    direct = compiled(graph.jaxpr)
    if not donates and (is_awaited or not graph.jaxpr.effects) and gains_from_optimism(graph.jaxpr):
        hopeful = compiled(optimistic(graph.jaxpr))
        direct = functools.partial(_first_hoping, hopeful, direct, before_rerun)
    # A signal's handler would run in the next callback, where XLA hides what it raises.
    calls_back = is_awaited or any(e.primitive is host_function_p for e in body)
    if interrupts.IS_POSSIBLE and is_on_cpu and (calls_back or may_never_end(graph.jaxpr)):
        can_repeat = not donates and not graph.jaxpr.effects
        direct = functools.partial(interrupts.call, direct, can_repeat)
    direct = functools.partial(_to_its_end, direct) if borrows else direct
    direct = functools.partial(_on_device, cpu, direct) if cpu else direct
    return lambda *inputs: direct(*inputs) if is_eager() else general(*inputs)


def _to_its_end(program: Program, *inputs: Any) -> list[Any]:
    outputs: list[Any] = jax.block_until_ready(program(*inputs))
    return outputs


def _on_device(device: Any, program: Program, *inputs: Any) -> list[Any]:
    with jax.default_device(device):
        return program(*inputs)


def _first_hoping(
    hopeful: Program, exact: Program, before_rerun: Callable[[Sequence[Any]], None], *inputs: Any
) -> list[Any]:
    *outputs, has_failed = hopeful(*inputs)
    if not item_of(has_failed):
        return outputs
    before_rerun(inputs)
    return exact(*inputs)


class _Direct:
    """The jitted direct form. It is made again without kernels if XLA cannot compile one."""

    def __init__(self, graph: Graph, jit: Callable[[Program], Any], is_on_cpu: bool) -> None:
        self.graph, self.jit, self.has_kernels = graph, jit, is_on_cpu
        self.jitted = jit(functools.partial(_replay, graph, self.has_kernels))

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            outputs: list[Any] = self.jitted(*inputs)
        except jax.errors.JaxRuntimeError:
            if not self.has_kernels or self._compiles(inputs):
                raise
            self.has_kernels = False
            self.jitted = self.jit(functools.partial(_replay, self.graph, False))
            return self(*inputs)
        return outputs

    def _compiles(self, inputs: tuple[Any, ...]) -> bool:
        try:
            self.jitted.lower(*inputs).compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True


def _replay(graph: Graph, has_kernels: bool, *inputs: Any) -> list[Any]:
    are_lent = [False] * len(graph.constants) + [type(x) is Lent for x in inputs]
    if any(are_lent):
        jaxpr = with_loans(graph.jaxpr, are_lent[: len(graph.jaxpr.invars)])
        graph, inputs = Graph(jaxpr, graph.constants), tuple(jax.tree.leaves(inputs))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in inputs)]
    count = len(graph.jaxpr.invars) - len(graph.constants)
    if any(mesh.size > 1 for mesh in meshes):  # Each device would have a page of its own.
        return graph(*inputs[:count], use=Use.RUN)
    if len(inputs) > count:
        graph = Graph(stoppable(graph.jaxpr), graph.constants)
    return graph(*inputs, use=Use.RUN_ON_CPU if has_kernels else Use.RUN)
