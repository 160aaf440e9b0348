"""Which kind of `Network` a user's module needs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import dy2st
from dy2st.training.keras_network import KerasNetwork
from dy2st.training.linen_network import LinenNetwork, is_linen
from dy2st.training.network import Network
from dy2st.training.places import is_keras


def network_of(module: Any, specs: "Sequence[dy2st.InputSpec] | None") -> Network:
    if type(module).__module__.startswith("dy2st."):  # The step is static already.
        module = module.__wrapped__
    if is_linen(module):
        return LinenNetwork(module, _examples(specs))
    if is_keras(module, "Layer"):
        return KerasNetwork(module, [str(spec.name) for spec in specs or ()], _examples(specs))
    return Network(module)


def _examples(specs: "Sequence[dy2st.InputSpec] | None") -> list[jax.Array] | None:
    """Inputs on which a module can create its weights. A free size is taken as 1."""
    if specs is None:
        return None
    shapes = [[size if type(size) is int else 1 for size in spec.shape] for spec in specs]
    dtypes = [jax.dtypes.canonicalize_dtype(spec.dtype) for spec in specs]
    return list(map(jnp.zeros, shapes, dtypes))
