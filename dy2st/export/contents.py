"""From a model's captured programs to its manifest and the bytes of its files."""

import sys
from collections.abc import Sequence
from typing import Any

from dy2st.export import lowering, manifest, outputs, values
from dy2st.export.capture import Capture
from dy2st.export.layouts import Leaf
from dy2st.export.manifest import Manifest
from dy2st.export.phases import Phase, transition
from dy2st.export.values import Recipe
from dy2st.export.weights import Weights
from dy2st.input_spec import InputSpec, is_key
from dy2st.ir import widths

Entry = dict[str, Any]
"""A name, a shape and a dtype."""

_TOOLS = ("dy2st", "jax", "jaxlib", "numpy", "safetensors")


class Contents:
    """`add` each phase in turn, and then `finish`."""

    def __init__(
        self, phases: Sequence[Phase], weights: Weights, platforms: tuple[str, ...]
    ) -> None:
        self._phases, self._weights, self._platforms = phases, weights, platforms
        self.notes: list[str] = []
        self._data: dict[str, bytes] = {}
        self._programs: dict[str, dict[str, Any]] = {}
        self._listed: dict[str, dict[str, Entry]] = {"outputs": {}, "taps": {}, "state": {}}
        self._is_wide = False

    def add(self, number: int, plain: Capture, tapped: Capture | None) -> None:
        self._add_program("program", number, plain)
        self._list(
            "outputs", outputs.listing(outputs.named_outputs(plain.description.result), plain)
        )
        if tapped is not None:
            taps = tapped.description.taps
            for name, recipe in outputs.named_outputs(tapped.description.result).items():
                if taps.get(name, recipe) != recipe:
                    raise ValueError(f"a tap and a different output are both named {name!r}")
            self._add_program("taps", number, tapped)
            self._list("taps", outputs.listing(taps, tapped))
        self._list("state", [*map(_state_entry, self._phases[number].layout.leaves)])
        self.notes = [*dict.fromkeys(self.notes + (tapped or plain).description.notes)]

    def _list(self, field: str, entries: list[Entry]) -> None:
        """A later phase tells what most calls are like."""
        self._listed[field] |= {entry["name"]: entry for entry in entries}

    def _add_program(self, kind: str, number: int, captured: Capture) -> None:
        role, description = manifest.role(kind, number), captured.description
        self._data[role], no_gradient = lowering.serialize(captured, self._weights, self._platforms)
        self._programs[role] = {
            "weights": captured.weight_names,
            "result": description.result,
            "named": description.taps | outputs.named_outputs(description.result),
            "errors": description.errors,
            "no_gradient": no_gradient,
        }
        if description.successors:
            layout = self._phases[number].layout
            self._programs[role] |= {
                "state": [_entry(layout.leaves[i].name, layout.leaves[i]) for i in layout.taken],
                "next": [transition(self._phases, s) for s in description.successors],
            }
        stored = [self._weights.arrays[name] for name in captured.weight_names]
        types: list[Any] = [*stored, *captured.input_types, *captured.result_types]
        self._is_wide |= any(widths.is_wide(array_type.dtype) for array_type in types)

    def finish(
        self, inputs: list[InputSpec], constraints: list[str], parameters: list[Recipe]
    ) -> tuple[Manifest, dict[str, bytes]]:
        self._weights.keep_only({n for entry in self._programs.values() for n in entry["weights"]})
        fields = {
            "format_version": self._version(inputs),
            "versions": {"python": sys.version.split()[0], **manifest.versions(*_TOOLS)},
            "platforms": list(self._platforms),
            "inputs": [_entry(spec.name, spec) for spec in inputs],
            "constraints": constraints,
            "outputs": list(self._listed["outputs"].values()),
            "taps": list(self._listed["taps"].values()),
            "weights": [_entry(name, array) for name, array in self._weights.arrays.items()],
            "notes": self.notes,
            "parameters": parameters,
            "programs": self._programs,
        }
        if len(self._phases) > 1:
            fields["state"] = list(self._listed["state"].values())
        return fields, {"weights": self._weights.to_bytes(), **self._data}

    def _version(self, inputs: list[InputSpec]) -> int:
        """The oldest format that can hold the model."""
        recipes = [
            [p["result"], p["errors"], *p["named"].values()] for p in self._programs.values()
        ]
        has_keys = any(is_key(spec.dtype) for spec in inputs)
        has_new_recipes = any(
            values.ADDED_IN_FORMAT_2 & node.keys() for node in values.nodes(recipes)
        )
        is_mixed = self._is_wide and not widths.user_is_wide()
        return 2 if has_keys or has_new_recipes or is_mixed or len(self._phases) > 1 else 1


def _entry(name: str | None, array: Any) -> Entry:
    return {"name": name, "shape": list(array.shape), "dtype": str(array.dtype)}


def _state_entry(leaf: Leaf) -> Entry:
    shape = [size if type(size) is int else None for size in leaf.shape]
    return _entry(leaf.name, leaf) | {"shape": shape}
