"""A stored StableHLO module as a JAX function, whichever version of JAX stored it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import mlir as artifacts
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from dy2st.export import container

_SIZE_CHECK = "shape_assertion"
_LASTING_DIALECTS = ("builtin", "func", "stablehlo", "chlo")
"""CHLO is stored with its meaning spelled out in StableHLO."""


class Module:
    """One program file. It takes and gives flat arrays, and has a derivative if one was saved."""

    def __init__(self, data: bytes, constraints: Sequence[str] = ()) -> None:
        self.contents = contents = container.read(data, tuple(constraints))
        self._by_jax = (
            jax.export.deserialize(bytearray(data)) if contents.needs_jaxs_reader else None
        )
        self._forward = _Function(contents)
        self._backward = None if contents.gradient is None else _Function(contents.gradient)
        self._forward.for_known_sizes  # noqa: B018  Else bad bytecode would fail on the first call.

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        if self._by_jax is not None:
            return list(self._by_jax.call(*arrays))
        if self._backward is None:
            return self._forward(*arrays)
        call = jax.custom_vjp(lambda *arrays: self._forward(*arrays))
        call.defvjp(lambda *arrays: (self._forward(*arrays), arrays), self._pull_back)
        return call(*arrays)

    def _pull_back(
        self, arrays: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> tuple[jax.Array | None, ...]:
        assert self._backward is not None
        given = [
            cotangent if _is_inexact(output) else _no_tangent(cotangent)
            for cotangent, output in zip(cotangents, self.contents.outputs, strict=True)
        ]
        results = zip(self._backward(*arrays, *given), arrays, strict=True)
        return tuple(result if _is_inexact(array) else None for result, array in results)

    def text(self) -> str:
        return self._forward.as_stored.mlir_module()  # type: ignore[no-any-return]

    def kernels(self) -> list[str]:
        """What it calls that is not StableHLO, and so lasts only as long as JAX keeps it."""
        names = set()
        for contents in filter(None, (self.contents, self.contents.gradient)):
            with mlir.make_ir_context():
                module = artifacts.deserialize_portable_artifact(contents.bytecode)
                for operation in _operations(module.operation):
                    is_lasting = operation.name.partition(".")[0] in _LASTING_DIALECTS
                    names.add(_call_target(operation) if is_lasting else operation.name)
        return sorted(name for name in names if name not in (None, _SIZE_CHECK))


class _Function:
    """Calls a module through an `Exported` that the installed JAX has made."""

    def __init__(self, contents: container.Contents) -> None:
        self._contents = contents

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        are_known = all(type(size) is int for array in arrays for size in array.shape)
        return list((self.for_known_sizes if are_known else self.as_stored).call(*arrays))

    @functools.cached_property
    def as_stored(self) -> jax.export.Exported:
        """A blank program is exported, so that whatever else JAX keeps in one is current."""
        contents, scalar = self._contents, jax.ShapeDtypeStruct((), np.float32)
        blank = jax.jit(lambda *_: [np.float32(0)] * len(contents.outputs))
        with jax.core.eval_context():
            exported = jax.export.export(blank)(*[scalar] * len(contents.inputs))
        return dataclasses.replace(
            exported,
            fun_name="saved_model",
            in_avals=contents.inputs,
            out_avals=contents.outputs,
            nr_devices=1,
            platforms=contents.platforms,
            mlir_module_serialized=contents.bytecode,
            calling_convention_version=contents.convention,
            module_kept_var_idx=contents.used_inputs,
            uses_global_constants=contents.has_late_constants,
        )

    @functools.cached_property
    def for_known_sizes(self) -> jax.export.Exported:
        """Without the checks of free sizes: they are not StableHLO, and the loader makes them."""
        with mlir.make_ir_context():
            module = artifacts.deserialize_portable_artifact(self._contents.bytecode)
            checks = [op for op in _operations(module.operation) if _call_target(op) == _SIZE_CHECK]
            if not checks:
                return self.as_stored
            for check in checks:
                check.erase()
            version = stablehlo.get_current_version()
            bytecode = artifacts.serialize_portable_artifact(module, version, True)
        return dataclasses.replace(self.as_stored, mlir_module_serialized=bytecode)


def _operations(operation: ir.Operation) -> Iterator[ir.Operation]:
    yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _operations(inner.operation)


def _call_target(operation: ir.Operation) -> str | None:
    if operation.name != "stablehlo.custom_call":
        return None
    return ir.StringAttr(operation.attributes["call_target_name"]).value


def _is_inexact(array: jax.Array | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _no_tangent(like: jax.Array) -> Any:
    return jax.interpreters.ad.zeros_like_aval(jax.core.ShapedArray(like.shape, jax.dtypes.float0))
