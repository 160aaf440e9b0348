"""Drawing the operands that the cases name.

| Name | Is |
|---|---|
| `a`, `b`, `mask` | Arrays of any rank that broadcast together. `b` has a dtype of its own. |
| `v`, `w`, `up` | Vectors of one length. `up` rises. |
| `m`, `t` | A matrix with `len(v)` columns, and an array of rank 3 |
| `sq`, `spd` | Square matrices of size `len(v)`. `spd` is mostly positive definite. |
| `s`, `k`, `f` | A NumPy scalar, a Python `int` and a Python `float`, none of them known |
| `i`, `idx` | An index into `v` and an array of them, now and then out of range |
"""

from dataclasses import dataclass

import numpy as np

DTYPES = {
    "b": ["bool"],
    "i": ["int8", "int16", "int32", "int64"],
    "u": ["uint8", "uint16", "uint32", "uint64"],
    "f": ["float16", "float32", "float64", "float64"],
    "c": ["complex64", "complex128"],
}
TAME, TIES, SPECIAL, EXTREME = "tame", "ties", "special", "extreme"
NAMES = "a b mask v w up m t sq spd s k f i idx".split()


def pick(rng, options):
    return options[rng.integers(len(options))]


def _values(rng, dtype, shape, mode):
    """Subnormal numbers are left out: XLA flushes them to zero."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "c":
        parts = [_values(rng, "float32", shape, TIES if mode == TIES else TAME) for _ in range(2)]
        return np.asarray(parts[0] + 1j * parts[1], dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        common = rng.integers(0 if dtype.kind == "u" else -3, 4 if mode == TIES else 10, shape)
        edges = [limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1, 64, 100]
    else:
        limits = np.finfo(dtype)
        common = rng.integers(-4, 5, shape) / 2 if mode == TIES else rng.normal(0, 3, shape)
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1]
        if mode == EXTREME:
            edges += [limits.max, limits.min, limits.eps, 0.5, 49, 1000, 8192, 300.7, -129.5]
    common = np.asarray(common).astype(dtype)
    if mode in (TAME, TIES):
        return common
    share = 0.5 if mode == EXTREME else 0.12
    return np.where(rng.random(shape) < share, rng.choice(np.array(edges, dtype), shape), common)


def _laid_out(array, layout):
    if layout == "fortran" and array.ndim:
        return np.asfortranarray(array)
    if layout == "strided" and array.ndim:
        return np.repeat(array, 2, -1)[..., ::2]
    if layout == "reversed" and array.ndim:
        return array[::-1].copy()[::-1]
    return array.astype(array.dtype.newbyteorder()) if layout == "swapped" else array


@dataclass
class World:
    """The types of one program's operands. Their values are drawn anew for each call."""

    dtype: str
    other: str
    shape: tuple
    other_shape: tuple
    length: int
    rows: int
    layout: str

    @classmethod
    def draw(cls, rng, kinds, may_be_empty):
        dtype = pick(rng, DTYPES[pick(rng, kinds)])
        other = dtype if rng.random() < 0.4 else pick(rng, DTYPES[pick(rng, kinds)])
        sizes = [0, 1, 2, 3] if may_be_empty and rng.random() < 0.15 else [1, 3, 4, 5, 6]
        shape = tuple(pick(rng, sizes) for _ in range(pick(rng, [0, 1, 1, 2, 2, 2, 3])))
        other_shape = pick(rng, [shape, shape, shape[1:], shape[:-1] + (1,)])
        layout = pick(rng, ["plain"] * 4 + ["fortran", "strided", "reversed", "swapped"])
        return cls(dtype, other, shape, other_shape, pick(rng, sizes), pick(rng, sizes), layout)

    def operands(self, rng, mode):
        def array(shape, dtype=self.dtype):
            return _values(rng, dtype, shape, mode)

        n, reach = self.length, self.length + (mode != TAME)
        root = _values(rng, self.dtype, (n, n), TIES).astype(np.result_type(self.dtype, "int8"))
        large = [300, -1, 2**31, -(2**40), 2**63 - 1, 128]
        with np.errstate(all="ignore"):
            drawn = {
                "a": array(self.shape),
                "b": array(self.other_shape, self.other),
                "mask": array(self.shape, "bool"),
                "v": array(n),
                "w": array(n, self.other),
                "up": np.sort(_values(rng, self.other, n, TIES if mode == TIES else TAME)),
                "m": array((self.rows, n)),
                "t": array((2, self.rows, n)),
                "sq": array((n, n)) + np.diag(np.full(n, 20)).astype(self.dtype),
                "spd": (root @ root.T.conj() + np.eye(n) * (-50 if mode == TIES else 3)),
                "s": array((), self.other),
                "k": np.array(pick(rng, large if mode == EXTREME else [0, 1, 2, 3])),
                "f": array((), "float64"),
                "i": np.array(rng.integers(-reach, max(reach, 1))),
                "idx": rng.integers(-reach, max(reach, 1), 4),
            }
            drawn["spd"] = drawn["spd"].astype(self.dtype)
        # Of several indices out of range, NumPy names the first in memory.
        layouts = dict.fromkeys(NAMES, self.layout) | {"idx": "plain"}
        return [_laid_out(np.asarray(drawn[name]), layouts[name]) for name in NAMES]
