"""The entries of a function's cache: compiled programs, and records of what has to run eagerly."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from dy2st.errors import Advice, ConversionError, Reason, Refusal, Site
from dy2st.function import context, library_errors, writes
from dy2st.function.crossing import Crossing
from dy2st.function.epilogue import build_epilogue, outputs_of
from dy2st.function.tracing import Invocation, Tracing, lock, site_of
from dy2st.host import fast_call
from dy2st.host.codegen import Namespace, Writer, indented, output_names
from dy2st.host.endings import Epilogue
from dy2st.host.expressions import Aspect, Code, Form, Guard, Source, Step, calling, sources_of
from dy2st.host.fast_call import FastCall
from dy2st.ir import direct, placement, widths
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.ir.jaxprs import ArrayType, equations
from dy2st.ir.passes import Use
from dy2st.ir.passes.lent_inputs import Lent
from dy2st.ir.passes.library_effects import ACTING
from dy2st.ir.primitives.host_call import Order
from dy2st.staging import effects
from dy2st.staging.bounded_lists import unbounded
from dy2st.staging.exits import Exit, Raised, Redo
from dy2st.staging.records import TraceOptions
from dy2st.state.call_values import Pin
from dy2st.state.shadows import Input
from dy2st.values.lazy import force


@dataclass(frozen=True)
class Options:
    """The arguments of `to_static`."""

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


class Entry:
    """Guards, and what to do when they hold."""

    call: FastCall

    def __init__(self, tracing: Tracing) -> None:
        self.namespace = Namespace()
        self.notes = tracing.trace.notes.by_site
        self.steps: list[Step] = []
        self.body: list[str] = []
        self._used: list[Source] = []
        self._array_guards: list[Guard] = []

    def _collect_guards(self, tracing: Tracing) -> None:
        reads = tracing.trace.shadows.reads
        for entry in tracing.trace.shadows.inputs.values():
            source, label, real = entry.source, entry.source.label, entry.real
            if type(real) is np.ndarray:
                reads.guard(Code("{}.shape == {}", source, real.shape), label, Aspect.SHAPE)
            elif isinstance(real, jax.Array):
                is_array = calling(isinstance, source, jax.Array)
                if not isinstance(real, Tracer):
                    is_array = Code("type({}) is {} or {}", source, type(real), is_array)
                reads.guard(is_array, label, Aspect.TYPE)
                code = Code(
                    "{0}.aval is {1} or {2}({0}, {1})",
                    source,
                    jax.typeof(real),
                    context.has_type_and_mesh,
                )
                self._array_guards.append(Guard(code, label, Aspect.SHAPE))
        self.steps = list(reads.steps.values())
        self._devices_guard = _devices_guard(tracing)

    def _compile(self) -> None:
        self.call = fast_call.compile_call(self.namespace, self.steps, self.body, self._used)

    def failed_guards(self, invocation: Invocation) -> list[Guard]:
        steps = [*self.steps, *(guard for guard in self._array_guards if guard not in self.steps)]
        return fast_call.failed_guards(self.namespace, steps, dict(vars(invocation)))

    @property
    def steps_without_jit(self) -> list[Step]:
        """For a call that does not come to `jax.jit`, which would have checked the shapes."""
        shapes = (g for g in self._array_guards if g.aspect is Aspect.SHAPE and g not in self.steps)
        return [*self.steps, *shapes]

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
    """Calls that are known not to compile. Its guards spare them another trace."""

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
            self.steps += self._array_guards + ([context.context_guard()] if raises else [])
        self.steps += filter(None, [self._devices_guard])
        self.body = [f"return {self.namespace.quote(run)}(target, args, kwargs)"]
        self._compile()


class DebugEntry(Entry):
    """Under `jax.debug_nans` the function itself runs, so that the faulty operation raises."""

    def __init__(self) -> None:
        self.namespace, self.notes, self._used, self._array_guards = Namespace(), {}, [], []
        self.steps = [Guard(calling(context.checks_each_operation), "jax.debug_nans", Aspect.VALUE)]
        self.body = ["return target(*args, **kwargs)"]
        self._compile()


def _devices_guard(tracing: Tracing) -> Guard | None:
    inputs = [e for e in tracing.trace.shadows.inputs.values() if isinstance(e.real, jax.Array)]
    if not inputs[1:] or (jax.device_count() == 1 and jax.default_backend() == "cpu"):
        return None
    test = calling(context.share_devices, *(entry.source for entry in inputs))
    expected = context.share_devices(*(entry.real for entry in inputs))
    return Guard(Code("{} == {}", test, expected), "the arrays' devices", Aspect.VALUE)


class Program(Entry):
    """A graph under `jax.jit`, with the host code before and after it."""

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
        if is_ordered and (
            is_sharded or not context.on_one_device(*(entry.real for entry in inputs))
        ):
            tracing.options.order = Order.SEVERAL_DEVICES
            self.graph, epilogue = tracing.run(lambda exits: self._finish(tracing, exits))
            inputs, is_ordered = list(tracing.trace.shadows.inputs.values()), False
        if not context.share_devices(*(entry.real for entry in inputs)):
            subject = "computing with arrays on different devices"
            raise Refusal(Reason.UNSUPPORTED, subject, self.site, Advice.DEVICES)
        super().__init__(tracing)
        trace, self._contexts = tracing.trace, context.Contexts()

        if not widths.has_float64() and not widths.user_is_wide() and _has_doubles(self.graph):
            raise Refusal(Reason.UNSUPPORTED, "a 64-bit float, which this device lacks,", self.site)
        self.has_effects = any(entry.source is effects.TOKEN for entry in inputs)
        self.is_reversible = not options.donate_argnames and not _acts_on_the_outside(self.graph)
        """Whether a run that stored nothing has left no trace, but for its own prints."""
        self._may_redo = self.is_reversible and not (self.has_effects or options.full_graph)
        self.is_reusable = not any(isinstance(c, Tracer) for c in self.graph.constants)
        run = self._jit(tracing, inputs, epilogue, compiled, is_sharded)
        self._collect_guards(tracing)
        self.steps += context.unkeyed_guards(self.graph) if compiled else ()
        self._array_guards += filter(None, [context.context_guard(), self._devices_guard])
        if is_ordered:
            code = calling(
                context.on_one_device, *(e.source for e in inputs if e.source is not effects.TOKEN)
            )
            self._array_guards.append(Guard(code, "the sharding", Aspect.VALUE))
        self.body = self._run_lines(tracing, run, epilogue)
        self.body += fast_call.epilogue_lines(self.namespace, epilogue, self._may_redo)
        self._used = [entry.source for entry in inputs]
        self._used += [*sources_of(epilogue.forms()), *trace.notes.host_sources]
        if self._unbounded:
            error = (
                f"{self.namespace.quote(ConversionError)}({self.namespace.quote(self._unbounded)})"
            )
            self.body.insert(0, f"if not {self.namespace.quote(runs_now)}(): raise {error}")
        self._compile()

    def tighten(self, invocation: Invocation) -> bool:
        return super().tighten(invocation) or self._contexts.admit_the_last()

    def _finish(self, tracing: Tracing, exits: list[Exit]) -> tuple[list[Any], Epilogue]:
        trace, options = tracing.trace, self._options
        is_vetted = id(exits[0].value) in trace.errors.from_libraries
        is_for_python = not options.full_graph or (tracing.lets_python_raise and not is_vetted)
        if not exits[1:] and isinstance(exits[0].kind, Raised) and is_for_python:
            raise AlwaysRaises(exits[0].kind)
        self._redo_codes = [n for n, exit in enumerate(exits, 1) if isinstance(exit.value, Redo)]
        refusal = unbounded(exits)
        if refusal and options.donate_argnames:
            raise Refusal(Reason.UNSUPPORTED, "donating arguments to a loop that grows a list")
        is_plain = not options.donate_argnames and options.out_shardings is None
        forwarded = {
            id(entry.tracer): entry.source
            for entry in trace.shadows.inputs.values()
            if isinstance(entry.real, jax.Array)
        }
        epilogue = build_epilogue(trace, exits, forwarded if is_plain else None, self.site)
        writes.guard_distinct_objects(trace)
        if refusal and not options.max_list_length:
            self._unbounded = str(refusal)
        if options.out_shardings is not None and not isinstance(exits[-1].kind, Raised):
            result = jax.tree.map(force, exits[-1].value)
            self._out_shardings = _by_leaf(options.out_shardings, result, epilogue.arrays())
        return outputs_of(epilogue) if trace.notes.has_loop else epilogue.arrays(), epilogue

    def _jit_options(self, tracing: Tracing, inputs: list[Input]) -> dict[str, Any]:
        options, result = self._options, dict[str, Any]()
        if options.donate_argnames:
            donors = [tracing.arguments.get(name) for name in options.donate_argnames]
            roots = [entry.source.root() for entry in inputs]
            result["donate_argnums"] = tuple(i for i, root in enumerate(roots) if root in donors)
        if options.in_shardings is not None:
            given = options.in_shardings
            given = tuple(given) if type(given) is list else given
            reals = [entry.real for entry in inputs]
            result["in_shardings"] = tuple(_by_leaf(given, tracing.invocation.args, reals))
        if self._out_shardings:
            result["out_shardings"] = self._out_shardings
        return result

    def _jit(
        self,
        tracing: Tracing,
        inputs: list[Input],
        epilogue: Epilogue,
        compiled: bool,
        is_sharded: bool,
    ) -> Form:
        """Make its jitted forms, and give the expression that runs the right one."""
        graph, donates = self.graph, bool(self._options.donate_argnames)
        has_jax = any(isinstance(entry.real, jax.Array) for entry in inputs)
        has_jax |= tracing.trace.notes.calls_jax
        cpu = None if has_jax else placement.cpu_if_better(graph.jaxpr)
        is_plain = compiled and not (is_sharded or donates)
        is_on_cpu = direct.use_on(cpu) is Use.RUN_ON_CPU
        crossing = Crossing(graph, inputs, epilogue, is_plain and is_on_cpu)
        name = getattr(self.site, "function", "program")
        flat = functools.partial(_flat_function, name, self._contexts)
        jit = functools.partial(jax.jit, **self._jit_options(tracing, inputs))
        self.flat = flat(graph, crossing.types)
        self.jitted = jit(self.flat)
        if is_sharded or not compiled:
            return crossing.call_of(self.jitted if compiled else self.flat)
        skip = functools.partial(_skip_effects, [entry.source for entry in inputs])
        fastest = direct.fastest(
            graph,
            lambda function, types, **settings: jit(flat(function, types), **settings),
            crossing.unbundled(self.jitted),
            crossing.caller._replace(donates=donates, cpu=cpu, before_rerun=skip),
        )
        return crossing.call_of(fastest)

    def _run_lines(self, tracing: Tracing, call: Form, epilogue: Epilogue) -> list[str]:
        quote, text = self.namespace.quote, Writer(self.namespace).text
        outputs = ", ".join(output_names(epilogue.arrays()).values())
        run = f"[{outputs}] = {text(call)}"
        lines = [run]
        if self._devices_guard:
            test = text(self._devices_guard.code)
            lines = ["try:", f"    {run}", "except ValueError:"]
            lines += [f"    if {test}: raise", f"    raise {quote(Mismatch)} from None"]
        if library_errors.may_arise_in(self.graph, tracing.trace.notes):
            if jax.default_backend() != "cpu":  # There the error would come after the call.
                lines.append(f"{quote(jax.block_until_ready)}([{outputs}])")
            lines = ["try:", *indented(lines), "except Exception as failure:"]
            lines += [f"    {quote(library_errors.raise_for)}(failure, {self._may_redo})"]
        if not self.has_effects:
            return lines
        codes, may_be_redone = self._redo_codes, tracing.trace.notes.may_be_redone
        values = ", ".join(f"{s.name!r}: {s.name}" for s in tracing.trace.notes.host_sources)
        return [
            f"call = {quote(effects.begin_call)}({{{values}}}, {may_be_redone})",
            "is_redone = False",
            "token = call.token",
            "try:",
            *indented(lines),
            *([f"    is_redone = call.held is not None and int(o0) in {codes}"] if codes else []),
            "finally:",
            f"    {quote(effects.end_call)}(call, not {quote(runs_now)}(), is_redone)",
        ]


def _skip_effects(sources: list[Source], operands: Sequence[Any]) -> None:
    if effects.TOKEN in sources:
        effects.start_again(operands[sources.index(effects.TOKEN)])


def _has_doubles(graph: Graph) -> bool:
    avals = (var.aval for equation in equations(graph.jaxpr) for var in equation.outvars)
    return any(getattr(aval, "dtype", None) in (np.float64, np.complex128) for aval in avals)


def _acts_on_the_outside(graph: Graph) -> bool:
    return any(e.effects and e.primitive.name in ACTING for e in equations(graph.jaxpr))


def _has_type(value: object, expected: ArrayType) -> bool:
    """The shape of an array that is lent has a guard."""
    if type(value) is Lent:
        return bool(value.memory.dtype == expected.dtype)
    return context.has_type(value, expected)


def _flat_function(
    name: str, contexts: context.Contexts, graph: direct.Program, types: Sequence[ArrayType]
) -> direct.Program:
    def flat(*arrays: Any) -> list[Any]:
        pairs = list(zip(arrays, types, strict=False))
        if not all(itertools.starmap(_has_type, pairs)):
            raise Mismatch
        if not contexts.admits(x.memory if type(x) is Lent else x for x, _ in pairs):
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
    if context.checks_each_operation():
        return DebugEntry()
    while True:
        try:
            options = TraceOptions(set(changing) - pinned)
            return build(Tracing(invocation, options, lets_python_raise=runs_now()))
        except Pin as pin:
            pinned |= pin.labels
