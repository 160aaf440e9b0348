"""Checks for the `train` extra on import, or Orbax would be missed only at the first save."""

import importlib.util

_PACKAGES = {"optax": "optax", "orbax.checkpoint": "orbax-checkpoint", "tqdm": "tqdm"}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


if _missing := [package for module, package in _PACKAGES.items() if not _is_installed(module)]:
    raise ImportError(
        f"training with dy2st needs {' and '.join(_missing)}: pip install {' '.join(_missing)}"
    )
