"""A saved model described in text."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dy2st.export import folder, manifest
from dy2st.export.loading import blaming, read_program
from dy2st.export.manifest import LoadError, Manifest
from dy2st.export.stablehlo import Module
from dy2st.input_spec import shape_text


def summary(path: Path, with_stablehlo: bool) -> str:
    """This checks the files, but does not need the model to run on this machine."""
    fields, data = folder.read(path)
    with blaming(path / manifest.NAME, "does not describe a model"):
        lines = _lines(fields)
        try:
            modules = {role: read_program(path, fields, data, role) for role in fields["programs"]}
        except LoadError as error:
            if with_stablehlo:
                raise
            return "\n".join([*lines, "", str(error)])
        lines += kernel_lines(modules.values())
        if with_stablehlo:
            lines += ["", "StableHLO:", modules["program"].text()]
    return "\n".join(lines)


def kernel_lines(modules: Iterable[Module]) -> list[str]:
    names = sorted({name for module in modules for name in module.kernels()})
    title = "Kernels that are not StableHLO, which JAX keeps for at least 6 months after saving:"
    return ["", title, *(f"  {name}" for name in names)] if names else []


def _lines(fields: Manifest) -> list[str]:
    versions, program = fields["versions"], fields["programs"]["program"]
    counts = [(math.prod(w["shape"]), np.dtype(w["dtype"]).itemsize) for w in fields["weights"]]
    total = f"{sum(n for n, _ in counts):,} values, {sum(n * size for n, size in counts):,} bytes"
    lines = [
        f"Format {fields['format_version']}, saved by dy2st {versions['dy2st']} "
        f"with JAX {versions['jax']}, for {', '.join(fields['platforms'])}"
    ]
    errors = [error for entry in fields["programs"].values() for error in entry["errors"]]
    notes = list(fields["notes"])
    if "first_jax" in versions:
        notes.append(f"it was upgraded, and first saved with JAX {versions['first_jax']}")
    if program["no_gradient"]:
        notes.append(f"it cannot be differentiated: {program['no_gradient']}")
    sections = {
        "Inputs": _table(fields["inputs"]) or ["none"],
        "Constraints": fields["constraints"],
        "Outputs": _table(fields["outputs"]) or ["none"],
        "Taps": _table(fields["taps"]) or ["none"],
        "State": _table(fields.get("state", [])) or ["no arrays"] * ("state" in fields),
        f"Weights ({total})": _table(fields["weights"]) or ["none"],
        "May raise": [*dict.fromkeys(f"{error['type']} at {error['place']}" for error in errors)],
        "Notes": notes,
    }
    for title, rows in sections.items():
        lines += ["", f"{title}:", *(f"  {row}" for row in rows)] if rows else []
    return lines


def _table(entries: list[dict[str, Any]]) -> list[str]:
    width = max((len(entry["name"]) for entry in entries), default=0)
    return [f"{entry['name']:{width}}  {_type_text(entry)}" for entry in entries]


def _type_text(entry: dict[str, Any]) -> str:
    if entry["shape"] is None:
        return "not always one array"
    return f"{entry['dtype']}{shape_text(entry['shape'])}"
