"""From a captured model to the bytes of a `jax.export` program."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from dy2st.errors import ConversionError
from dy2st.export import keys
from dy2st.export.capture import Capture
from dy2st.export.weights import Weights
from dy2st.ir import widths

DEFAULT_PLATFORMS = ("cpu", "cuda", "tpu")
_PLATFORMS = (*DEFAULT_PLATFORMS, "rocm")
_LOCATIONS = "jax_traceback_in_locations_limit"


def platform_names(platforms: str | Iterable[str] | None) -> tuple[str, ...]:
    if platforms is None:
        return DEFAULT_PLATFORMS
    given = [platforms] if isinstance(platforms, str) else list(platforms)
    names = tuple(dict.fromkeys(str(name).lower().replace("gpu", "cuda") for name in given))
    if not names or not set(names) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be some of {list(_PLATFORMS)}, not {given}")
    return names


def serialize(
    captured: Capture, weights: Weights, platforms: tuple[str, ...]
) -> tuple[bytes, str | None]:
    """The program, with its derivative or else with the reason why it has none."""
    stored = [weights.arrays[name] for name in captured.weight_names]
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in stored]
    types += map(keys.stored_type, captured.input_types)

    def export(platforms: tuple[str, ...]) -> jax.export.Exported:
        def program(*arrays: Any) -> list[Any]:
            inputs = map(keys.restored, arrays[len(stored) :], captured.input_types)
            return captured.run(weights, arrays[: len(stored)], list(inputs))

        return jax.export.export(jax.jit(program), platforms=platforms)(*types)

    def lowers_for(platform: str) -> bool:
        try:
            export((platform,))
        except Exception:
            return False
        return True

    is_wide = any(widths.is_wide(array_type.dtype) for array_type in types + captured.result_types)
    with without_source_paths(), widths.wide() if is_wide else contextlib.nullcontext():
        try:
            exported = export(platforms)
        except Exception as error:
            fine = [name for name in platforms if platforms[1:] and lowers_for(name)]
            hint = f"\nWay out: pass platforms={fine}." if fine else ""
            raise ConversionError(f"jax.export refuses it: {first_line(error)}{hint}") from error
        try:
            if captured.description.successors:
                return bytes(exported.serialize()), "it is stateful"
            return bytes(exported.serialize(vjp_order=1)), None
        except Exception as error:
            return bytes(exported.serialize()), first_line(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


@contextlib.contextmanager
def without_source_paths() -> Iterator[None]:
    """JAX would write the saving machine's file names into the program."""
    limit = getattr(jax.config, _LOCATIONS)
    jax.config.update(_LOCATIONS, 0)
    try:
        yield
    finally:
        jax.config.update(_LOCATIONS, limit)
