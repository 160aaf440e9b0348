"""`compare` and `assert_equivalent`."""

import contextlib
import dataclasses
import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.comparison.precision import precision_of
from dy2st.comparison.report import Report, Row, Tolerance, judge
from dy2st.comparison.world import World
from dy2st.errors import ConversionError
from dy2st.function.decorator import to_static
from dy2st.function.static import Static, StaticFunction
from dy2st.function.switch import enable_to_static_guard
from dy2st.function.tracing import Invocation
from dy2st.function.writes import state_is_scratch
from dy2st.state.adapters import adapter_for
from dy2st.values.plain import Marker

_ABSENT = Marker("nothing")


def compare(
    fn: Any,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad: bool = False,
) -> Report:
    """Run `fn` eagerly and compiled from the same state, which is left as it was found.

    Compares results, changed state, printed text, exceptions and, with `grad`, the gradients for
    the floating-point arrays in the arguments and in the model. Tolerances follow the dtype.
    """
    if isinstance(fn, type):
        raise TypeError(f"compare needs a function or a model, not the class {fn.__name__}")
    static: Any = fn if isinstance(fn, Static) else to_static(fn)
    call = static._invocation(args, kwargs or {})
    cache = static._cache
    if cache.options.donate_argnames:  # The arguments are needed twice, and afterwards.
        static = StaticFunction(call.target, dataclasses.replace(cache.options, donate_argnames=()))
        args, cache = call.args, static._cache
    names = dict(zip(call.parameter_names(), call.args, strict=True)) | call.kwargs
    own_name = (
        getattr(call.target, "__name__", "self") if not hasattr(call.target, "__self__") else "self"
    )
    world = World(
        names
        | {
            own_name if own_name not in names else "function": getattr(
                call.target, "__self__", call.target
            ),
            "code": call.target,
        }
    )
    eager_calls = cache.eager_calls

    def rows(run: Callable[[], dict[str, Any]], with_state: bool) -> list[Row]:
        eager, compiled = (_observe(world, run, flag, with_state) for flag in (False, True))
        tolerance = Tolerance(rtol, atol, precision_of(cache.jaxprs()))
        found = [
            judge(path, eager.get(path, _ABSENT), compiled.get(path, _ABSENT), tolerance)
            for path in eager | compiled
            if not all(_is_unchanged(world, path, side) for side in (eager, compiled))
        ]
        refused.append(compiled.get("exception type") is ConversionError.__name__)
        return [row for row in found if not (row.ok and row.path.endswith(" (layout)"))]

    refused: list[bool] = []
    table = rows(lambda: {"result": static(*args, **(kwargs or {}))}, with_state=True)
    if grad:
        table += rows(
            lambda: _gradients(static, Invocation(call.target, args, kwargs or {}), call, world),
            with_state=False,
        )
    return Report(tuple(table), compiled=cache.eager_calls == eager_calls and not any(refused))


def assert_equivalent(
    fn: Any,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad: bool = False,
) -> Report:
    """Like `compare`, but raises `AssertionError` with the report if the modes differ."""
    report = compare(fn, *args, kwargs=kwargs, rtol=rtol, atol=atol, grad=grad)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _is_unchanged(world: World, path: str, observed: dict[str, Any]) -> bool:
    before, after = world.initial.get(path, _ABSENT), observed.get(path, _ABSENT)
    return before is after or (
        not isinstance(before, jax.Array) and judge(path, before, after, Tolerance(0, 0)).ok
    )


def _observe(
    world: World, run: Callable[[], dict[str, Any]], is_static: bool, with_state: bool
) -> dict[str, Any]:
    printed, extra = io.StringIO(), {}
    try:
        with enable_to_static_guard(is_static), contextlib.redirect_stdout(printed):
            try:
                extra = run()
                jax.effects_barrier()
            except Exception as error:
                extra = {"exception type": type(error).__name__, "exception text": str(error)}
        seen = (
            world.leaves(extra) if with_state else {"grad " + path: v for path, v in extra.items()}
        )
    finally:
        world.restore()
    return seen | (
        {"printed text": printed.getvalue()} if with_state and printed.getvalue() else {}
    )


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


def _gradients(static: Any, given: Invocation, call: Invocation, world: World) -> dict[str, Any]:
    """The gradients of a fixed, uneven weighting of the results, so that errors cannot cancel."""
    pairs, structure = jax.tree.flatten_with_path((given.args, given.kwargs))
    names = call.parameter_names()[len(call.args) - len(given.args) :]
    paths = [
        (path[1].key if path[0].idx else names[path[1].idx]) + jax.tree_util.keystr(path[2:])
        for path, _ in pairs
    ]
    inputs = {p: leaf for p, (_, leaf) in zip(paths, pairs, strict=True) if _is_float_array(leaf)}
    passed = set(map(id, inputs.values()))
    held = [h for h in world.holders if _is_float_array(h[3]) and id(h[3]) not in passed]

    def loss(arrays: dict[str, Any]) -> Any:
        leaves = [
            arrays.get(p, leaf) if p in inputs else leaf
            for p, (_, leaf) in zip(paths, pairs, strict=True)
        ]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        for path, holder, key, _ in held:
            if adapter := adapter_for(holder):
                adapter.put(holder, key, arrays[path])
        results = filter(_is_float_array, jax.tree.leaves(static(*args, **kwargs)))
        weighted = (
            r * np.cos(np.arange(r.size) + i).reshape(r.shape) for i, r in enumerate(results)
        )
        return sum((part.sum() for part in weighted), jnp.zeros(()))

    reset = state_is_scratch.set(True)
    try:
        return jax.grad(loss)(inputs | {path: array for path, _, _, array in held})  # type: ignore[no-any-return]
    finally:
        state_is_scratch.reset(reset)
