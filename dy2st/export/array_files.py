"""The `.npy` and `.npz` files of the command line."""

import io
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.export import folder, keys
from dy2st.input_spec import InputSpec, check_range, is_key

_MAGIC = (b"\x93NUMPY", b"PK")


def read_feed(arguments: list[str], specs: list[InputSpec]) -> dict[str, Any]:
    feed: dict[str, Any] = {}
    by_name = {str(spec.name): spec for spec in specs}
    for argument in arguments:
        for name, array in _read(argument, list(by_name)).items():
            if name in feed:
                raise ValueError(f"the input {name!r} is given twice")
            feed[name] = _as_input(array, by_name[name]) if name in by_name else array
    return feed


def _as_input(array: Any, spec: InputSpec) -> Any:
    """Make the types that NumPy's files cannot hold."""
    if is_key(spec.dtype):
        return keys.from_file(array, spec)
    is_float = array.dtype.kind == "f" and jnp.issubdtype(spec.dtype, jnp.floating)
    if is_float and not _is_numpys(spec.dtype):
        check_range(array, spec.dtype, str(spec.name))
        return array.astype(spec.dtype)
    return array


def _read(argument: str, names: list[str]) -> dict[str, Any]:
    """`NAME=FILE.npy`, an `.npz` file of named arrays, or the only input's `FILE.npy`."""
    name, _, file = argument.partition("=")
    if not file or (name not in names and Path(argument).is_file()):
        name, file = "", argument
    contents = _load(file)
    if isinstance(contents, dict):
        if name and name not in contents:
            raise ValueError(f"{file} has no array {name!r}, only {list(contents)}")
        return {name: contents[name]} if name else contents
    if not name and len(names) != 1:
        raise ValueError(f"write --input NAME={file}; the inputs are {names}")
    return {name or names[0]: contents}


def _load(file: str) -> Any:
    data = Path(file).read_bytes()
    if not data.startswith(_MAGIC):
        raise ValueError(f"{file} is not a .npy or .npz file; write it with numpy.save")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _native(loaded)
        return {name: _native(array) for name, array in loaded.items()}
    except Exception as error:
        raise ValueError(f"{file} cannot be read: {error}") from None


def _native(array: Any) -> Any:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_numpys(dtype: Any) -> bool:
    """NumPy's files have no name for bfloat16 or the 8-bit floats."""
    return bool(np.dtype(dtype).isbuiltin == 1)


def storable(name: str, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex | str):
        raise ValueError(f"{name!r} is a {type(value).__name__} here, and not one array")
    if isinstance(value, jax.Array) and is_key(value.dtype):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if isinstance(value, str) or _is_numpys(array.dtype):
        return array
    return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int8)


def write(path: Path, arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise ValueError(f"{path} can hold one array, not {list(arrays)}; use .npz or --fetch")
        np.save(buffer, *arrays.values())
    else:
        with zipfile.ZipFile(buffer, "w") as archive:  # `np.savez` cannot take the name "file".
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
        path.write_bytes(buffer.getvalue())
    else:
        folder.replace_file(path, buffer.getvalue())
