"""Reads the container in which `jax.export` stores a program, without JAX's own reader.

JAX reads a container for 6 months, but the StableHLO inside it is readable for 5 years. The
container is a FlatBuffer, in which a field keeps its number for ever, so the few fields that say
how to call the StableHLO are read here.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from flatbuffers import encode, number_types, packer  # type: ignore[import-untyped]
from flatbuffers.table import Table  # type: ignore[import-untyped]


class _Field(IntEnum):
    """Of a program."""

    PLATFORMS = 9
    ORDERED_EFFECTS = 10
    BYTECODE = 13
    CONVENTION = 14
    USED_INPUTS = 15
    HAS_LATE_CONSTANTS = 16
    GRADIENT = 17
    DEVICES = 18
    TYPES = 19
    INPUT_TYPES = 22
    OUTPUT_TYPES = 23


_SHAPE, _DTYPE = 1, 2
"""The fields of an array's type."""

_DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 "
    "complex128 bfloat16 int4 uint4 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float0 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn"
).split()
"""In the order of their codes."""


@dataclass(frozen=True)
class Contents:
    """A StableHLO module, and how it is called."""

    bytecode: bytes
    inputs: tuple[jax.core.ShapedArray, ...]
    outputs: tuple[jax.core.ShapedArray, ...]
    used_inputs: tuple[int, ...]
    """Those of `inputs` that the module takes."""
    platforms: tuple[str, ...]
    convention: int
    has_late_constants: bool
    """Whether sizes or the platform are filled in when it is compiled."""
    needs_jaxs_reader: bool
    """Whether it is for several devices or has effects, which only JAX's reader describes."""
    gradient: "Contents | None"
    """From the inputs and a cotangent for each output, to a cotangent for each input."""


class _Record:
    """One table of a FlatBuffer, read by the numbers of its fields."""

    def __init__(self, data: bytes, position: int) -> None:
        self._table = Table(data, position)

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, flags: Any) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, flags))

    def vector(self, field: int, flags: Any) -> np.ndarray[Any, Any]:
        offset = self._offset(field)
        return self._table.GetVectorAsNumpy(flags, offset) if offset else np.zeros(0, np.uint8)

    def _items(self, field: int) -> range:
        if not (offset := self._offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)

    def _record_at(self, position: int) -> "_Record":
        return _Record(self._table.Bytes, self._table.Indirect(position))

    def strings(self, field: int) -> list[str]:
        return [self._table.String(position).decode() for position in self._items(field)]

    def records(self, field: int) -> list["_Record"]:
        return [self._record_at(position) for position in self._items(field)]

    def record(self, field: int) -> "_Record | None":
        offset = self._offset(field)
        return self._record_at(self._table.Pos + offset) if offset else None


def read(data: bytes, constraints: tuple[str, ...] = ()) -> Contents:
    """`constraints` are the bounds on free sizes, which the container does not hold."""
    root = _Record(data, encode.Get(packer.uoffset, data, 0))
    return _contents(root, jax.export.SymbolicScope(constraints))


def _contents(program: _Record, scope: jax.export.SymbolicScope) -> Contents:
    types = [_array_type(record, scope) for record in program.records(_Field.TYPES)]
    inputs, outputs = (
        tuple(types[index] for index in program.vector(field, number_types.Uint32Flags))
        for field in (_Field.INPUT_TYPES, _Field.OUTPUT_TYPES)
    )
    devices = program.number(_Field.DEVICES, number_types.Uint32Flags)
    gradient = program.record(_Field.GRADIENT)
    return Contents(
        bytecode=program.vector(_Field.BYTECODE, number_types.Uint8Flags).tobytes(),
        inputs=inputs,
        outputs=outputs,
        used_inputs=tuple(program.vector(_Field.USED_INPUTS, number_types.Uint16Flags).tolist()),
        platforms=tuple(program.strings(_Field.PLATFORMS)),
        convention=program.number(_Field.CONVENTION, number_types.Uint16Flags),
        has_late_constants=bool(program.number(_Field.HAS_LATE_CONSTANTS, number_types.BoolFlags)),
        needs_jaxs_reader=devices != 1 or bool(program.records(_Field.ORDERED_EFFECTS)),
        gradient=None if gradient is None else _contents(gradient, scope),
    )


def _array_type(record: _Record, scope: jax.export.SymbolicScope) -> jax.core.ShapedArray:
    shape = jax.export.symbolic_shape(",".join(record.strings(_SHAPE)), scope=scope)
    name = _DTYPES[record.number(_DTYPE, number_types.Int8Flags)]
    return jax.core.ShapedArray(shape, jax.dtypes.float0 if name == "float0" else np.dtype(name))
