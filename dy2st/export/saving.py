"""`save`."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from dy2st.errors import ConversionError, Refusal
from dy2st.export import folder, lowering
from dy2st.export.capture import Capture, capture
from dy2st.export.contents import Contents
from dy2st.export.layouts import AS_SAVED
from dy2st.export.overlaps import refuse_overlaps
from dy2st.export.phases import explore
from dy2st.export.signature import Signature, Sizes, narrowed, readings, sizes_in
from dy2st.export.weights import Weights
from dy2st.function.static import Static
from dy2st.input_spec import InputSpec, is_key, match_parameters
from dy2st.staging.bounded_lists import checked_bound
from dy2st.state.provenance import Wrapper

_JITTED: Any = type(jax.jit(abs))
_FREE_SIZE_HINT = (
    "If a free size is the cause: fix it in input_spec, give sizes that must be equal one name, "
    'or bound a named size, as in constraints=["length <= 512"].'
)


def save(
    target: Any,
    path: str | os.PathLike[str],
    input_spec: Any = None,
    platforms: str | Iterable[str] | None = None,
    *,
    constraints: str | Iterable[str] = (),
    format: str = "stablehlo",
    max_list_length: int | None = None,
    stateful: bool = False,
) -> None:
    """Write a function, method or model to the folder `path`, for `load` to run without its source.

    >>> save(model, "saved/net", [InputSpec([None, 28, 28, 1], name="image")])  # doctest: +SKIP

    `input_spec` defaults to the one given to `to_static`, and `platforms` to CPU, CUDA and TPU.
    `constraints` bound named sizes, as in `"length <= 512"`. `format="onnx"` writes `model.onnx`.
    A list that grows in a loop needs `max_list_length`, given here or to `to_static`.

    With `stateful`, the loaded model keeps what the original writes, from each call to the next.

    What cannot be saved is a `ConversionError`. Prints, and by default changes of state, are left
    out with a warning. The target is not changed, and neither is the folder if saving fails.
    """
    if format not in ("stablehlo", "onnx"):
        raise ValueError(f"format must be 'stablehlo' or 'onnx', not {format!r}")
    if type(stateful) is not bool:
        raise TypeError(f"stateful must be True or False, not {stateful!r}")
    if stateful and format == "onnx":
        raise ConversionError("an ONNX model cannot keep state, so it cannot be stateful")
    place, function = folder.as_path(path), _function(target)
    input_spec = _declared(target, "input_spec") if input_spec is None else input_spec
    signature = _signature(function, input_spec)
    longest = checked_bound(max_list_length) or _declared(target, "max_list_length")
    capturing = functools.partial(capture, function, signature, max_list_length=longest)
    bounds = _constraints(constraints, signature)
    try:
        if format == "onnx":
            notes = _save_onnx(capturing, place, signature, bounds, platforms)
        else:
            names = lowering.platform_names(platforms)
            notes = _save_stablehlo(capturing, place, signature, bounds, names, stateful)
    except (Refusal, ConversionError) as error:
        has_free = any(type(size) is not int for spec in signature.inputs for size in spec.shape)
        hint = f"\n{_FREE_SIZE_HINT}" if has_free and isinstance(error, Refusal) else ""
        name = getattr(function, "__name__", type(function).__name__)
        raise ConversionError(f"cannot save {name}: {error}{hint}") from error.__cause__
    for note in notes:
        warnings.warn(f"{place}: {note}", UserWarning, stacklevel=2)


def _function(target: Any) -> Any:
    while isinstance(target, Wrapper) or type(target) is _JITTED:
        target = target.__wrapped__
    if isinstance(target, type):
        raise TypeError(f"save needs an instance of {target.__name__}, not the class")
    if callable(target):
        return target
    if callable(forward := getattr(target, "forward", None)):
        return _function(forward)
    raise TypeError(
        "save needs a function, or an object with __call__ or forward, "
        f"but the given {type(target).__name__} is not callable"
    )


def _declared(target: Any, option: str) -> Any:
    inner = [getattr(target, name, None) for name in ("__func__", "__call__", "forward")]
    given = (getattr(s._cache.options, option) for s in (target, *inner) if isinstance(s, Static))
    return next((value for value in given if value is not None), None)


def _signature(function: Any, input_spec: Any) -> Signature:
    arguments = match_parameters(() if input_spec is None else input_spec, function, 0)
    signature = Signature(arguments, by_keyword=isinstance(input_spec, dict))
    args, kwargs = signature.call_with(signature.inputs)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # A built-in function may have no signature.
        pass
    except TypeError as error:
        raise ValueError(
            f"input_spec must describe each input, as in [InputSpec([None, 3])]: {error}"
        ) from None
    return signature


def _constraints(given: str | Iterable[str], signature: Signature) -> list[str]:
    constraints = [given] if isinstance(given, str) else list(given)
    names = sorted({s for spec in signature.inputs for s in spec.shape if isinstance(s, str)})
    for text in constraints:
        if not isinstance(text, str):
            raise TypeError(f"a constraint must be a string such as 'n <= 8', not {text!r}")
        if unknown := [n for n in sizes_in(text) if n not in names]:
            raise ValueError(f"the constraint {text!r} has {unknown}, but the sizes are {names}")
    return constraints


def _capture(
    capturing: Callable[..., Capture],
    signature: Signature,
    constraints: Sequence[str],
    stateful: bool = False,
) -> tuple[Capture, Weights, Sizes]:
    """With its taps. A 64-bit input keeps its width, unless the model only hands it to JAX."""
    declared = signature.inputs
    narrow = list(map(narrowed, declared))
    if narrow == declared:
        return _first_reading(capturing, declared, constraints)
    try:
        found = _first_reading(capturing, declared, constraints)
    except (Refusal, ConversionError) as error:
        found = _first_reading(capturing, narrow, constraints)
        names = [spec.name for spec in declared if spec not in narrow]
        found[0].description.notes.append(
            f"it takes {names} as 32-bit JAX arrays. As 64-bit NumPy values, "
            + " ".join(line.strip() for line in str(error).partition("Way out")[0].splitlines())
        )
        return found
    needed = [(declared if i in found[0].wide_inputs else narrow)[i] for i in range(len(narrow))]
    if stateful or needed == declared:
        return found
    return _first_reading(capturing, needed, constraints)


def _first_reading(
    capturing: Callable[..., Capture], inputs: list[InputSpec], constraints: Sequence[str]
) -> tuple[Capture, Weights, Sizes]:
    failures: list[BaseException] = []
    for sizes in readings(inputs):
        weights = Weights()
        try:
            captured = capturing(sizes.types(constraints), weights, with_taps=True)
        except (Refusal, ConversionError) as failure:
            failures.append(failure)
        else:
            return captured, weights, sizes
    raise failures[-1]


def _save_onnx(
    capturing: Callable[..., Capture],
    path: Path,
    signature: Signature,
    constraints: list[str],
    platforms: Any,
) -> list[str]:
    from dy2st.export import onnx_format

    if platforms is not None:
        raise ValueError("platforms does not apply to ONNX, where the runtime picks the device")
    if constraints:
        raise ConversionError("ONNX cannot express constraints on sizes")
    if keys := [spec.name for spec in signature.inputs if is_key(spec.dtype)]:
        raise ConversionError(f"ONNX has no type for a random key, which {keys[0]!r} is")
    file = onnx_format.destination(path)
    captured, weights, sizes = _capture(capturing, signature, constraints)
    refuse_overlaps(captured.numpy_arrays)
    notes = list(captured.description.notes)
    if taps := list(captured.description.taps):
        notes.append(f"the taps {taps} are left out, as an ONNX runtime would always compute them")
        captured = capturing(captured.input_types, weights, with_taps=False)
    notes += onnx_format.write(file, captured, weights, sizes.inputs)
    return notes


def _save_stablehlo(
    capturing: Callable[..., Capture],
    path: Path,
    signature: Signature,
    constraints: list[str],
    platforms: tuple[str, ...],
    stateful: bool,
) -> list[str]:
    folder.check_replaceable(path)
    from_saved = functools.partial(capturing, layout=AS_SAVED if stateful else None)
    first, weights, sizes = _capture(from_saved, signature, constraints, stateful)
    again = functools.partial(capturing, first.input_types, weights)
    found = explore(first, lambda layout: again(with_taps=True, layout=layout))
    refuse_overlaps([use for phase in found for use in phase.captured.numpy_arrays])
    if len(found) == 1:  # It has no state.
        first.description.successors, stateful = [], False
    contents = Contents(found, weights, platforms)
    for number, phase in enumerate(found):
        plain, tapped = phase.captured, None
        if plain.description.taps:  # A program of their own, so that they cost a call nothing.
            plain, tapped = again(with_taps=False, layout=phase.layout if stateful else None), plain
        contents.add(number, plain, tapped)
    fields, data = contents.finish(sizes.inputs, constraints, signature.parameters)
    folder.write(path, fields, data)
    return contents.notes
