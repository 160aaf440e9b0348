"""The JSON file that describes a saved model, and the checks that it is the one that was saved."""

import hashlib
import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

NAME = "manifest.json"
FORMAT = "dy2st"
VERSION = 2
"""The newest. A model is written in the oldest format that can hold it."""
MAX_BYTES = 16 * 2**20

Manifest = dict[str, Any]

_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class LoadError(Exception):
    """A folder cannot be used as a saved model. The message names the file and the cause."""


def role(kind: str, phase: int) -> str:
    """The key of a program among `programs` and `files`. Its kind is "program" or "taps"."""
    return f"{kind}{phase or ''}"


def versions(*tools: str) -> dict[str, str]:
    """Of the installed packages."""

    def version(tool: str) -> str:
        try:
            return metadata.version(tool)
        except metadata.PackageNotFoundError:
            return "unknown"

    return {tool: version(tool) for tool in tools}


def checksum(manifest: Manifest) -> str:
    """Of what it says, not of its bytes, so that line ends and layout do not matter."""
    contents = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def to_bytes(contents: Manifest) -> bytes:
    manifest = {"format": FORMAT, **contents}
    data = json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise ValueError(f"the manifest would take {len(data)} bytes; the limit is {MAX_BYTES}")
    return data


def parse(path: Path) -> Manifest:
    """Read a dy2st manifest of any version."""
    if not path.is_file():
        raise LoadError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise LoadError(f"{path} is too large: a manifest has at most {MAX_BYTES} bytes")
    try:
        manifest = json.loads(data)  # Given bytes, it understands byte order marks.
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise LoadError(f'{path} is not the manifest of a dy2st model: no "format": "{FORMAT}"')
    return manifest


def read(path: Path) -> Manifest:
    """Read a manifest that this version understands, and that is as it was saved."""
    manifest = parse(path)
    version, files = manifest.get("format_version"), manifest.get("files")
    if type(version) is not int or version < 1:
        raise LoadError(f"{path} has no valid format version: {version!r:.40}")
    if version > VERSION:
        raise LoadError(
            f"{path} has format version {version}, which is newer than the {VERSION} that this "
            "dy2st reads; upgrade dy2st"
        )
    if not isinstance(files, dict) or not all(isinstance(f, dict) for f in files.values()):
        raise LoadError(f"{path} was altered: it has no list of files")
    for entry in files.values():
        name = entry.get("name")
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise LoadError(f"{path} points outside its folder, to {name!r:.200}")
    try:
        is_intact = manifest.get("checksum") == checksum(manifest)
    except RecursionError:
        is_intact = False
    if not is_intact:
        raise LoadError(f"{path} was altered: its contents do not match its checksum")
    return manifest
