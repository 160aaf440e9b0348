"""A saved model described in text."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dy2st.export import folder, manifest
from dy2st.export.loading import blaming, read_program
from dy2st.export.manifest import Manifest
from dy2st.input_spec import shape_text


def summary(path: Path, with_stablehlo: bool) -> str:
    """This checks the files, but does not need the model to run on this machine."""
    fields, data = folder.read(path)
    with blaming(path / manifest.NAME, "does not describe a model"):
        lines = _lines(fields)
        if with_stablehlo:
            lines += ["", "StableHLO:", read_program(path, fields, data, "program").mlir_module()]
    return "\n".join(lines)


def _lines(fields: Manifest) -> list[str]:
    versions, program = fields["versions"], fields["programs"]["program"]
    counts = [(math.prod(w["shape"]), np.dtype(w["dtype"]).itemsize) for w in fields["weights"]]
    total = f"{sum(n for n, _ in counts):,} values, {sum(n * size for n, size in counts):,} bytes"
    lines = [
        f"Format {fields['format_version']}, saved by dy2st {versions['dy2st']} "
        f"with JAX {versions['jax']}, for {', '.join(fields['platforms'])}"
    ]
    notes = list(fields["notes"])
    if program["no_gradient"]:
        notes.append(f"it cannot be differentiated: {program['no_gradient']}")
    sections = {
        "Inputs": _table(fields["inputs"]) or ["none"],
        "Constraints": fields["constraints"],
        "Outputs": _table(fields["outputs"]) or ["none"],
        "Taps": _table(fields["taps"]) or ["none"],
        f"Weights ({total})": _table(fields["weights"]) or ["none"],
        "May raise": [f"{error['type']} at {error['place']}" for error in program["errors"]],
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
