"""NumPy programs that reduce and multiply large inputs, which then go by blocks of rows.

python -m tests.generated.row_blocks --programs 500
"""

import contextlib
import sys
import warnings
from random import Random

import jax
import jax.numpy as jnp
import numpy as np

import dy2st
from tests.generated.harness import load, source_file, sweep

SHAPES = [(600, 250), (601, 250), (401, 401), (70_001, 3), (37, 50, 90), (150_001,), (4, 40_000)]
DTYPES = ["float64", "float64", "float32", "int64", "int32", "complex128"]
REDUCTIONS = "sum sum max min mean any all argmax argmin".split()
FORMS = """{x} + {y}; {x} * {y}; {x} - {y}; {x} * 2; abs({x}); {x} > {y}; {x} == {y}; {x}.T
    {x}[::-1]; {x}[..., ::-1]; {x}[..., 1:]; {x}[1:]; {x}[..., ::2]; {x}[:, None]; {x}[None]
    {x}[:, 0]; {x}.reshape(len({x}), -1); {x}.ravel(); np.where({x} > 0, {y}, 1)
    np.maximum({x}, {y})
    {x}.real.astype(float); {x} @ {y}; {x} @ {y}; {x}.T @ {y}; {x} @ w[: {x}.shape[-1]]
    w[: len({x})] @ {x}; {x} * w[: len({x}), None]; np.einsum('i...,i...->i', {x}, {y})
    np.outer(w[: len({x})], w[: {x}.shape[-1]]) + {x}; {x} - {x}.max({axis}, keepdims=True)"""
_FORMS = [form.strip() for line in FORMS.splitlines() for form in line.split(";")]
_MOST_ITEMS = 10**6


def arguments(seed: int, call: int) -> list[np.ndarray]:
    """Small whole numbers, so that the order of a sum does not matter. A later call has a NaN."""
    draw, random = Random(seed), np.random.default_rng([seed, call])
    shape, dtype = draw.choice(SHAPES), np.dtype(draw.choice(DTYPES))
    a, b, w = (random.integers(-2, 3, s).astype(dtype) for s in (shape, shape, max(shape)))
    if call and dtype.kind == "f":
        a.flat[random.integers(a.size)] = np.nan
    return [a, b, w]


def _value_of(text: str, values: dict[str, np.ndarray]) -> np.ndarray | None:
    """None if it is an error, or is too large in its size or its items."""
    with contextlib.suppress(ValueError, IndexError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        size = jax.eval_shape(lambda known: eval(text, {"np": jnp}, known), values).size
        value = eval(text, {"np": np}, values) if 0 < size <= _MOST_ITEMS else np.inf
        return value if np.abs(value).max() < 2**20 else None
    return None


def source_of(seed: int) -> str:
    draw, lines = Random(-seed - 1), []
    values = dict(zip("abw", arguments(seed, 0), strict=True))
    names, length = ["a", "b"], draw.randint(2, 8)
    while len(lines) < length:
        x, y = draw.choice(names[-3:] + ["a"]), draw.choice(names)
        axis = draw.choice([None, 0, -1, -1, 1])
        reduction = f"{{x}}.{draw.choice(REDUCTIONS)}({{axis}}, keepdims={draw.random() < 0.4})"
        form = reduction if draw.random() < 0.3 else draw.choice(_FORMS)
        if (value := _value_of(text := form.format(x=x, y=y, axis=axis), values)) is not None:
            values[name := f"v{len(lines)}"] = value
            lines.append(f"    {name} = {text}\n")
            names += [name] if np.ndim(value) and "mean" not in text else []
    results = [f"v{n}" for n in range(length) if n == length - 1 or draw.random() < 0.4]
    return (
        f"import numpy as np\ndef f(a, b, w):\n{''.join(lines)}    return [{', '.join(results)}]\n"
    )


def difference(seed: int) -> str:
    """Empty if there is none."""
    with source_file(source := source_of(seed)) as path:
        function = load(path).f
        static = dy2st.to_static(function, full_graph=True)
        for call in range(2):
            pairs = zip(
                function(*arguments(seed, call)), static(*arguments(seed, call)), strict=True
            )
            for want, got in pairs:
                is_alike = (type(want), want.dtype, want.shape) == (type(got), got.dtype, got.shape)
                if not is_alike or not np.allclose(want, got, 1e-5, 1e-9, equal_nan=True):
                    return f"# Seed {seed}, call {call}\n{source}"
    return ""


if __name__ == "__main__":
    sys.exit(sweep(difference, __doc__))
