"""The names under which a saved model's results can be fetched."""

from collections.abc import Iterator
from typing import Any

from dy2st.export import values
from dy2st.export.capture import Capture
from dy2st.export.values import Recipe


def named_outputs(result: Recipe) -> dict[str, Recipe]:
    """Each array is named by its path: `output`, `output_1`, `logits`, `boxes.0`."""
    named: dict[str, Recipe] = {}
    for name, recipe in _leaves(result, ""):
        if name in named:
            raise ValueError(f"two parts of the result would both be named {name!r}")
        named[name] = recipe
    return named


def _leaves(recipe: Recipe, path: str) -> Iterator[tuple[str, Recipe]]:
    kinds = [
        kind for kind in ("tuple", "list", "dict", "namedtuple", "dataclass") if kind in recipe
    ]
    if not kinds:
        if values.slots_of(recipe):
            yield path or "output", recipe
        return
    items = recipe[kinds[0]]
    keys = recipe.get("fields") or [values.builder(key)(()) for key in recipe.get("keys", [])]
    for key, item in zip(keys or range(len(items)), items, strict=True):
        first = key if isinstance(key, str) and key else f"output_{key}"
        yield from _leaves(item, f"{path}.{key}" if path else first)


def listing(named: dict[str, Recipe], captured: Capture) -> list[dict[str, Any]]:
    """Names, shapes and dtypes. The last two are null for what is not always one array."""
    symbols = {str(size) for t in captured.input_types for size in t.shape}
    entries = []
    for name, recipe in named.items():
        options = [option for option in recipe.get("options", [recipe]) if "missing" not in option]
        shape = dtype = None
        if len(options) == 1 and (slot := values.only_slot(options[0])) is not None:
            found = captured.result_types[slot]
            shape, dtype = [_size(size, symbols) for size in found.shape], str(found.dtype)
        elif len(options) == 1 and "key" in options[0]:
            found = captured.result_types[options[0]["key"]]
            shape, dtype = [_size(size, symbols) for size in found.shape[:-1]], options[0]["dtype"]
        entries.append({"name": name, "shape": shape, "dtype": dtype})
    return entries


def _size(size: Any, symbols: set[str]) -> int | str | None:
    if type(size) is int:
        return size
    unnamed = [symbol for symbol in symbols if symbol.startswith("any") and symbol[3:].isdigit()]
    return None if any(symbol in str(size) for symbol in unnamed) else str(size)
