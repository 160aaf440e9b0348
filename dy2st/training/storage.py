"""Checkpoint folders: named arrays, stored by Orbax, and a JSON manifest.

    checkpoint.json    the format, the arrays' names, a checksum of each file, and any other facts
    arrays-1/          written by Orbax

The manifest is replaced last and in one step, so after a kill the folder holds the old checkpoint
or the new one. A run's folder holds numbered checkpoints: `checkpoint-000001` and so on.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import dy2st
from dy2st.training import processes

FORMAT = 1
MANIFEST = "checkpoint.json"
_ARRAYS = re.compile(r"arrays-(\d+)(\.orbax-checkpoint-tmp.*)?")
_NUMBERED = re.compile(r"checkpoint-(\d+)")


def write(folder: Path, arrays: dict[str, Any], facts: dict[str, Any]) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"a checkpoint is a folder, but {folder} is a file")
    json.dumps(facts)  # Fail before anything is written.
    old = _matching(folder, _ARRAYS)
    place = folder.absolute() / f"arrays-{max(old.values(), default=0) + 1}"
    processes.wait_for_all("dy2st: a place was chosen")
    folder.mkdir(parents=True, exist_ok=True)
    # Orbax takes no empty array, and not every name.
    tree = {str(index): array for index, array in enumerate(arrays.values()) if array.size}
    _checkpointer().save(place, tree | {"format": np.array(FORMAT)})
    if processes.is_first():
        if (marker := place / "commit_success.txt").exists():  # It would tell where this was saved.
            marker.write_text("committed\n")
        content = {
            "arrays": [[name, list(a.shape), str(a.dtype)] for name, a in arrays.items()],
            "folder": place.name,
            "files": _checksums(place, flush=True),
            "facts": facts,
        }
        manifest = {"format": FORMAT, "checksum": _checksum(content), "content": content}
        replace_file(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        for path in old:
            shutil.rmtree(path)
    processes.wait_for_all("dy2st: the checkpoint is whole")


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and facts of a checkpoint, or of the newest one of a run."""
    if not (folder / MANIFEST).is_file():
        if not (found := numbered(folder)):
            why = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
            raise dy2st.LoadError(f"{folder} is not a training checkpoint: {why}")
        folder = found[-1]
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
        is_whole = version != FORMAT or manifest["checksum"] == _checksum(manifest["content"])
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise dy2st.LoadError(f"the checkpoint {folder} is damaged: {MANIFEST} was altered or cut")
    if version != FORMAT:
        raise dy2st.LoadError(
            f"the checkpoint {folder} has format {version!r}, and this dy2st reads format {FORMAT}"
        )
    content = manifest["content"]
    place = folder.absolute() / content["folder"]
    found_sums = _checksums(place)
    for name, checksum in content["files"].items():
        if found_sums.get(name) != checksum:
            fault = "was altered or cut" if name in found_sums else "is missing"
            raise dy2st.LoadError(
                f"the checkpoint {folder} is damaged: {place.name}/{name} {fault}"
            )
    tree = _checkpointer().restore(place)
    arrays = {
        name: np.asarray(tree[str(index)]) if all(shape) else np.zeros(shape, dtype)
        for index, (name, shape, dtype) in enumerate(content["arrays"])
    }
    return arrays, content["facts"]


def newest(run: Path) -> Path | None:
    """Where to resume. What `Model.save` once put in the folder itself must not hide progress."""
    if found := numbered(run):
        return found[-1]
    return run if (run / MANIFEST).is_file() else None


def numbered(run: Path) -> list[Path]:
    """The finished checkpoints of a run, oldest first."""
    return [path for path in _matching(run, _NUMBERED) if (path / MANIFEST).is_file()]


def next_numbered(run: Path) -> Path:
    """An unfinished checkpoint's folder is used again."""
    numbers = _matching(run, _NUMBERED)
    number = max((numbers[path] for path in numbered(run)), default=0) + 1
    processes.wait_for_all("dy2st: a number was chosen")
    return run / f"checkpoint-{number:06}"


def remove(folder: Path) -> None:
    (folder / MANIFEST).unlink()  # First, so that a half-removed one does not look damaged.
    shutil.rmtree(folder)


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".partial")
    with draft.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _matching(folder: Path, pattern: re.Pattern[str]) -> dict[Path, int]:
    paths = folder.iterdir() if folder.is_dir() else ()
    found = {path: int(match[1]) for path in paths if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _checksums(folder: Path, flush: bool = False) -> dict[str, str]:
    sums = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb+") if flush else path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            if flush:
                os.fsync(file.fileno())
        sums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return sums


def _checkpointer() -> Any:
    import orbax.checkpoint as orbax  # type: ignore[import-untyped]  # It takes seconds.

    return orbax.Checkpointer(orbax.PyTreeCheckpointHandler())
