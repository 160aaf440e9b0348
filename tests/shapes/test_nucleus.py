"""examples/nucleus.py on tiny random weights."""

import jax
import jax.numpy as jnp

from examples import nucleus
from tests.test_generate import model  # noqa: F401


def test_prompts_of_many_lengths_share_a_program(model):  # noqa: F811
    for length in range(2, 6):
        arguments = model, jnp.arange(length) + 8, 3, 0.9, jax.random.key(length)
        tokens = nucleus.sample(*arguments).tolist()
        assert length < 5 or tokens == nucleus.sample.__wrapped__(*arguments).tolist()
    assert nucleus.sample.trace_count == 3
