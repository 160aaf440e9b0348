"""A sample of the sweep. `python -m tests.shapes.sweep` runs all of it."""

import pytest

from dy2st.ir.passes.padding.lengths import Lengths
from tests.shapes import sweep

SAMPLE = [
    "numpy.max",
    "numpy.reshape",
    "at.add",
    "nn.softplus",
    "lax.conv",
    "random.normal(columns)",
    "random.categorical",
    "jax.custom_vjp",
    "index.mask(rows)",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_matches_eager_mode(name):
    sweep.check(name, by_mask=SAMPLE.index(name) % 2 == 0)


@pytest.mark.parametrize("method", ["fill", "seal"])
def test_it_notices_padding_that_leaks(method, monkeypatch):
    monkeypatch.setattr(Lengths, method, lambda self, value, *_: value.buffer)
    with pytest.raises(AssertionError):
        sweep.check("numpy.multiply", by_mask=True)
