"""What it would cost at least to notice the changes that docs/libraries.md lists as unnoticed.

Each row adds the missing work, in its quickest form, to a call on a model of Flax's own layers.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
from flax import nnx

from benchmarks.calls import NnxModel, X
from benchmarks.timing import Row, cold, fastest, micros

_LAYERS = 50


def _model() -> NnxModel:
    return NnxModel([nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(_LAYERS)])


def _profiled(call: Callable[[], Any], on_event: Callable[..., None]) -> Any:
    sys.setprofile(on_event)
    try:
        return call()
    finally:
        sys.setprofile(None)


def _with_check(measure: str, model: NnxModel, check: Callable[[], object]) -> Row:
    model(X)
    times = fastest(lambda: (check(), model(X))[1], lambda: model(X), repeats=20)
    return Row(measure, "the call alone", times[0] / times[1], None, micros(*times))


def _inner_functions() -> Row:
    """One comparison for each module, of the globals that the library code which ran has named."""
    model, named = _model(), dict[str, set[str]]()

    def note(frame: FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.partition(".")[0] in ("jax", "flax"):
            names = (n for n in frame.f_code.co_names if callable(frame.f_globals.get(n)))
            named.setdefault(module, set()).update(names)

    jax.clear_caches()
    _profiled(lambda: jax.eval_shape(lambda x: model.layers[0](x), X), note)
    reads = [(operator.itemgetter(*ns), vars(sys.modules[m])) for m, ns in named.items() if ns]
    guards = [(read, namespace, read(namespace)) for read, namespace in reads]
    measure = f"Guards on the {sum(map(len, named.values()))} inner functions of a layer"
    small = NnxModel([model.layers[0]])
    return _with_check(measure, small, lambda: [read(at) == was for read, at, was in guards])


def _option_types() -> Row:
    model = _model()
    layers = list(model.layers)

    def check() -> list[bool]:
        return [
            type(one.in_features) is type(one.out_features) is int and one.use_bias is True
            for one in layers
        ]

    return _with_check(f"Guards on the types of {_LAYERS} layers' options", model, check)


def _watch() -> Row:
    """A profile function that does nothing, which is less than the watch does."""

    def first_call() -> Callable[[], Any]:
        model = _model()
        return lambda: model(X)

    def watched() -> Callable[[], Any]:
        call = first_call()
        return lambda: _profiled(call, lambda frame, event, function: None)

    ours, plain = cold(watched), cold(first_call)
    return Row("First call under the watch", "without it", ours / plain, None, f"{plain:.2f} s")


def rows() -> Iterator[Row]:
    yield from (_inner_functions(), _option_types(), _watch())
