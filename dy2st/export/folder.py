"""Writing a saved model's folder atomically, and reading its files back checked.

Each data file has its checksum in its name, so a new model's files never replace the old one's.
Replacing the manifest, in one rename, is what switches the folder from the old model to the new.
"""

import contextlib
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dy2st.export import manifest
from dy2st.export.manifest import LoadError, Manifest

_DATA_FILE = re.compile(r"(weights|program\d*|taps\d*)-[0-9a-f]{16}\.(safetensors|jaxexport)")
_UNFINISHED = re.compile(r"\.dy2st-[0-9a-f]{16}\.tmp")


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError("path is empty")
    return Path(path)


def contents(folder: Path) -> set[str]:
    """The names in a folder that is to be written, less what a killed save left."""
    if not os.path.lexists(folder):
        return set()
    if not folder.is_dir():
        raise FileExistsError(f"{folder} exists and is not a folder, so it is not overwritten")
    return {name for name in os.listdir(folder) if not _UNFINISHED.fullmatch(name)}


def check_replaceable(folder: Path) -> None:
    if all(map(_DATA_FILE.fullmatch, contents(folder))):
        return
    try:
        manifest.parse(folder / manifest.NAME)
    except LoadError as error:
        raise FileExistsError(
            f"{folder} is not empty and is not a saved model, so it is not overwritten ({error})"
        ) from None


def write(
    folder: Path, fields: Manifest, data: dict[str, bytes], replacing: Manifest | None = None
) -> None:
    """`data` has each file's bytes by its role. Files that are not dy2st's are left alone.

    With `replacing`, the folder must still hold that model.
    """
    files: dict[str, dict[str, Any]] = {}
    for role, blob in data.items():
        digest = hashlib.sha256(blob).hexdigest()
        name = f"{role}-{digest[:16]}.{'safetensors' if role == 'weights' else 'jaxexport'}"
        files[role] = {"name": name, "bytes": len(blob), "sha256": digest}
    text, names = manifest.to_bytes(fields | {"files": files}), {f["name"] for f in files.values()}
    with writing(folder):
        check_replaceable(folder)
        if replacing is not None and manifest.read(folder / manifest.NAME) != replacing:
            raise LoadError(f"{folder} was saved again meanwhile, so it is left as it is")
        before = contents(folder)
        try:
            for role, blob in data.items():
                replace_file(folder / files[role]["name"], blob)
            replace_file(folder / manifest.NAME, text)
        finally:
            # Asked of the disk, as an interrupt can arrive just after the rename.
            is_done = _holds(folder / manifest.NAME, text)
            for name in contents(folder) - (names if is_done else before):
                if _DATA_FILE.fullmatch(name):
                    with contextlib.suppress(OSError):
                        os.unlink(folder / name)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make the folder and keep other writers out. A new folder that stays empty is removed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _opened(folder) as descriptor:
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
            for name in filter(_UNFINISHED.fullmatch, os.listdir(folder)):
                os.unlink(folder / name)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(os.devnull if sys.platform == "win32" else folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """After a crash at any point, the file has either its old bytes or all the new ones."""
    unfinished = path.with_name(f".dy2st-{secrets.token_hex(8)}.tmp")
    try:
        with unfinished.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    with _opened(path.parent) as descriptor, contextlib.suppress(OSError):
        os.fsync(descriptor)


def read(folder: Path) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest and each file's bytes by its role, all as they were saved."""
    try:
        if not folder.is_dir():
            cause = "is a file, not a folder" if folder.exists() else "does not exist"
            raise LoadError(f"{folder} {cause}")
        if (folder / "model.onnx").exists() and not (folder / manifest.NAME).exists():
            raise LoadError(f"{folder} holds model.onnx, which is for an ONNX runtime to load")
        while True:
            fields = manifest.read(folder / manifest.NAME)
            try:
                return fields, {role: _checked(folder, f) for role, f in fields["files"].items()}
            except (LoadError, FileNotFoundError):
                if manifest.read(folder / manifest.NAME) == fields:  # Else a save has just ended.
                    raise
    except OSError as error:
        raise LoadError(f"{error.filename or folder} cannot be read: {error.strerror}") from None


def _checked(folder: Path, entry: dict[str, Any]) -> bytes:
    path: Path = folder / entry["name"]
    if not path.is_file():
        raise LoadError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    # A download cache links all of a folder's files, the manifest too, into one store.
    if path.resolve().parent not in (folder.resolve(), (folder / manifest.NAME).resolve().parent):
        raise LoadError(f"{path} is a link that points outside its folder")
    size, expected = path.stat().st_size, entry.get("bytes")
    if size != expected:
        cause = "is truncated" if type(expected) is int and size < expected else "was altered"
        raise LoadError(f"{path} {cause}: it has {size} bytes, but was saved with {expected}")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != entry.get("sha256"):
        raise LoadError(f"{path} was altered: its contents do not match its checksum")
    return data
