"""The entries of a function's cache: compiled programs, and records of what has to run eagerly."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from dy2st.errors import ConversionError, Reason, Refusal, Site
from dy2st.function import fast_call, writes
from dy2st.function.fast_call import Epilogue, FastCall, Step, has_type
from dy2st.function.tracing import Invocation, Tracing, lock, site_of
from dy2st.ir.jax_compat import Graph, Tracer, runs_now
from dy2st.ir.primitives.host_call import Order
from dy2st.staging import effects
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.tails import unbounded
from dy2st.state.call_values import Pin
from dy2st.state.reads import Aspect, Guard, Source
from dy2st.state.shadows import Input
from dy2st.state.stand_ins import force

# A jaxpr has these built in, while `jax.jit` expects to be traced again when they change.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_threefry_partitionable",
)


@dataclass(frozen=True)
class Options:
    input_spec: Any = None
    full_graph: bool = False
    donate_argnames: tuple[str, ...] = ()
    in_shardings: Any = None
    out_shardings: Any = None
    max_list_length: int | None = None

    def whole(self) -> "Options":
        return replace(self, full_graph=True)


class Mismatch(Exception):
    """The guards passed, but `jax.jit` found other shapes or settings. Nothing has run."""


class AlwaysRaises(Exception):
    """The trace ended in an exception on every path."""

    def __init__(self, kind: Raised) -> None:
        self.kind = kind


def _settings() -> tuple[Any, ...]:
    return tuple(getattr(jax.config, name) for name in _SETTINGS)


class Entry:
    """Guards, and what to do when they hold."""

    call: FastCall

    def __init__(self, tracing: Tracing) -> None:
        reads = tracing.trace.shadows.reads
        self.constants, self.quote = reads.constants, reads.quote
        self.notes = tracing.trace.notes
        self.steps: list[Step] = []
        self.body: list[str] = []
        self._array_guards: list[Guard] = []

    def _collect_guards(self, tracing: Tracing) -> None:
        shadows, quote = tracing.trace.shadows, self.quote
        for entry in shadows.inputs.values():
            name, label, real = entry.source.name, entry.source.label, entry.real
            if type(real) is np.ndarray:
                shadows.reads.guard(f"{name}.shape == {quote(real.shape)}", label, Aspect.SHAPE)
            elif isinstance(real, jax.Array):
                fast = (
                    "" if isinstance(real, Tracer) else f"type({name}) is {quote(type(real))} or "
                )
                shadows.reads.guard(
                    f"{fast}isinstance({name}, {quote(jax.Array)})", label, Aspect.TYPE
                )
                expected = quote(jax.typeof(real))
                code = f"{name}.aval is {expected} or {quote(has_type)}({name}, {expected})"
                self._array_guards.append(Guard(code, label, Aspect.SHAPE))
        self.steps = list(shadows.reads.steps.values())

    def _settings_guard(self) -> Guard:
        code = f"{self.quote(_settings)}() == {self.quote(_settings())}"
        return Guard(code, "JAX's configuration", Aspect.VALUE)

    def _compile(self) -> None:
        self.call = fast_call.compile_call(self.steps, self.body, self.constants)

    def failed_guards(self, invocation: Invocation) -> list[Guard]:
        steps = [*self.steps, *(guard for guard in self._array_guards if guard not in self.steps)]
        return fast_call.failed_guards(steps, self.constants, dict(vars(invocation)))

    def tighten(self, invocation: Invocation) -> bool:
        """After a `Mismatch`, check in Python what differed, which is then cheaper to find out.

        Until then shapes are left to `jax.jit`, which checks them in any case.
        """
        with lock:
            failed = self.failed_guards(invocation)
            self.steps += [g for g in self._array_guards if g in failed and g not in self.steps]
            self._compile()
        return bool(failed)


class EagerEntry(Entry):
    def __init__(
        self, tracing: Tracing, run: Callable[..., Any], lenient: bool, raises: bool = False
    ) -> None:
        """If `lenient`, it also holds for other numbers, sizes and shapes.

        Whether a call `raises` can depend on JAX's settings, which are slow to read.
        """
        super().__init__(tracing)
        self._collect_guards(tracing)
        if lenient:
            loose = (Aspect.NUMBER, Aspect.SIZE, Aspect.SHAPE)
            self.steps = [s for s in self.steps if not (isinstance(s, Guard) and s.aspect in loose)]
        else:
            self.steps += self._array_guards + ([self._settings_guard()] if raises else [])
        self.body = [f"return {self.quote(run)}(target, args, kwargs)"]
        self._compile()


class Program(Entry):
    def __init__(self, tracing: Tracing, options: Options, compiled: bool = True) -> None:
        """Trace the call. Unless `compiled`, the graph is replayed into the caller's own trace."""
        self.site: Site | None = site_of(tracing.invocation.target)
        self._options = options
        self._unbounded = ""
        self._out_shardings: list[Any] | None = None
        self.graph, epilogue = tracing.run(lambda exits: self._finish(tracing, exits))
        inputs = list(tracing.trace.shadows.inputs.values())
        is_ordered = any(entry.source is effects.TOKEN for entry in inputs)
        is_sharded = options.in_shardings is not None or options.out_shardings is not None
        if is_ordered and (is_sharded or not _on_one_device(*(entry.real for entry in inputs))):
            tracing.prepare = lambda trace: setattr(trace, "order", Order.SEVERAL_DEVICES)
            self.graph, epilogue = tracing.run(lambda exits: self._finish(tracing, exits))
            inputs, is_ordered = list(tracing.trace.shadows.inputs.values()), False
        super().__init__(tracing)
        trace = tracing.trace
        self.warnings, self.writes = list(trace.warnings), epilogue.writes
        self.is_reusable = not any(isinstance(c, Tracer) for c in self.graph.constants)
        name = getattr(self.site, "function", "program")
        self.flat = _flat_function(self.graph, [entry.tracer for entry in inputs], name, is_ordered)
        self.jitted = jax.jit(self.flat, **self._jit_options(tracing, inputs))
        self._collect_guards(tracing)
        self._array_guards.append(self._settings_guard())
        if is_ordered:
            arrays = ", ".join(e.source.name for e in inputs if e.source is not effects.TOKEN)
            code = f"{self.quote(_on_one_device)}({arrays})"
            self._array_guards.append(Guard(code, "the sharding", Aspect.VALUE))
        self.body = self._run_lines(tracing, inputs, epilogue, compiled) + epilogue.lines
        if self._unbounded:
            error = f"{self.quote(ConversionError)}({self.quote(self._unbounded)})"
            self.body.insert(0, f"if not {self.quote(runs_now)}(): raise {error}")
        self._compile()

    def _finish(self, tracing: Tracing, exits: list[Exit]) -> tuple[list[Any], Epilogue]:
        trace, options = tracing.trace, self._options
        if not exits[1:] and isinstance(exits[0].kind, Raised) and not options.full_graph:
            raise AlwaysRaises(exits[0].kind)
        refusal = unbounded(exits)
        if refusal and options.donate_argnames:
            raise Refusal(Reason.UNSUPPORTED, "donating arguments to a loop that grows a list")
        is_plain = not options.donate_argnames and options.out_shardings is None
        forwarded = {
            id(entry.tracer): entry.source
            for entry in trace.shadows.inputs.values()
            if is_plain and isinstance(entry.real, jax.Array)
        }
        epilogue = fast_call.build_epilogue(trace, exits, forwarded, self.site)
        writes.guard_distinct_objects(trace)
        if refusal and not options.max_list_length:
            self._unbounded = str(refusal)
        if options.out_shardings is not None and not isinstance(exits[-1].kind, Raised):
            result = jax.tree.map(force, exits[-1].value)
            self._out_shardings = _by_leaf(options.out_shardings, result, epilogue.tracers)
        return epilogue.tracers, epilogue

    def _jit_options(self, tracing: Tracing, inputs: list[Input]) -> dict[str, Any]:
        options, result = self._options, dict[str, Any]()
        if options.donate_argnames:
            steps = tracing.trace.shadows.reads.steps.values()
            sources = {step.name: step for step in steps if isinstance(step, Source)}
            donors = [tracing.arguments.get(name) for name in options.donate_argnames]
            roots = [fast_call.root_of(entry.source, sources) for entry in inputs]
            result["donate_argnums"] = tuple(i for i, root in enumerate(roots) if root in donors)
        if options.in_shardings is not None:
            given = options.in_shardings
            given = tuple(given) if type(given) is list else given
            reals = [entry.real for entry in inputs]
            result["in_shardings"] = tuple(_by_leaf(given, tracing.invocation.args, reals))
        if self._out_shardings:
            result["out_shardings"] = self._out_shardings
        return result

    def _run_lines(
        self, tracing: Tracing, inputs: list[Input], epilogue: Epilogue, compiled: bool
    ) -> list[str]:
        quote = self.quote
        outputs = ", ".join(name for name, _ in epilogue.outputs.values())
        arrays = ", ".join(entry.source.name for entry in inputs)
        run = f"[{outputs}] = {quote(self.jitted if compiled else self.flat)}({arrays})"
        if not any(entry.source is effects.TOKEN for entry in inputs):
            return [run]
        values = ", ".join(f"{name!r}: {name}" for name in tracing.trace.host_sources)
        return [
            f"call = {quote(effects.begin_call)}({{{values}}})",
            "token = call.token",
            "try:",
            f"    {run}",
            "finally:",
            f"    {quote(effects.end_call)}(call, not {quote(runs_now)}())",
        ]


def _on_one_device(*arrays: Any) -> bool:
    return all(jax.typeof(array).sharding.mesh.size <= 1 for array in arrays)


def _flat_function(
    graph: Graph, tracers: Sequence[Any], name: str, one_device: bool
) -> Callable[..., list[Any]]:
    types, settings = [jax.typeof(tracer) for tracer in tracers], _settings()

    def flat(*arrays: Any) -> list[Any]:
        if _settings() != settings or not all(map(has_type, arrays, types)):
            raise Mismatch
        if one_device and not _on_one_device(*arrays):
            raise Mismatch
        return graph(*arrays)

    flat.__name__ = flat.__qualname__ = re.sub(r"\W", "", name, flags=re.ASCII) or "program"
    return flat


def _by_leaf(prefix: Any, tree: Any, leaves: list[Any]) -> list[Any]:
    """Spread a tree of shardings over `tree`, and give the one that each of `leaves` gets."""
    found: dict[int, Any] = {}

    def spread(sharding: Any, subtree: Any) -> None:
        found.update(dict.fromkeys(map(id, jax.tree.leaves(subtree)), sharding))

    jax.tree.map(spread, prefix, tree, is_leaf=lambda node: node is None)
    return [found.get(id(leaf)) for leaf in leaves]


def with_pins(
    invocation: Invocation,
    changing: Collection[str],
    pinned: set[str],
    build: Callable[[Tracing], Entry],
) -> Entry:
    """Build an entry, holding more and more changing numbers fixed until libraries accept them."""
    while True:
        try:
            return build(Tracing(invocation, set(changing) - pinned))
        except Pin as pin:
            pinned |= pin.labels
