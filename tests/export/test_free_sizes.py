"""Python code that looks at a free size is staged or refused, and never decided while saving."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import ConversionError, InputSpec

MATRIX = InputSpec([None, None])
SAMPLES = [
    jnp.asarray(np.arange(1, m * n + 1, dtype=np.float32).reshape(m, n))
    for m, n in [(1, 2), (3, 3), (2, 1)]
]


def comparisons(x):
    n, m = x.shape
    return [
        1 if x.shape[0] == 1 else 2,
        len(x) != 1,
        n > 2,
        n == m,
        n == 1.0,
        1 < n < 3,
        x.size == 2,
        x.shape == (1, 2),
        list(x.shape) != [3, 3],
        x.shape in [(1, 2), (3, 3)],
        n in {1, 2},
        1 in x.shape,
        bool(n - 1),
        (n - 1) or 7,
        all(size - 1 for size in x.shape),
        isinstance(n, int),
    ]


def arithmetic(x):
    n = len(x)
    divided = 6 // (n - 1) + 7 % (n**2 - 1) if n > 1 else 0
    return [divided, n**-0.5, 1 / n, (n - 4) // 2, max(x.shape), [4, 5, 6, 7][n], float(n)]


def shapes(x):
    n, m = x.shape
    return x.reshape(n * m), jnp.arange(n + 1), x[: n // 2 + 1], jnp.tril(jnp.ones((m, m)))


def loops(x):
    state, outputs = jnp.zeros(len(x)), jnp.zeros_like(x)
    for t in range(x.shape[1]):
        state = jnp.tanh(state + x[:, t])
        outputs = outputs.at[:, t].set(state)
    total = 0.0
    for index, (row, other) in enumerate(zip(x, reversed(x), strict=False)):
        total += index * (row @ other)
    count = 0
    while count < len(x):
        count += 2
    return outputs, total, count


def recurrent(x):
    state = jnp.zeros(len(x))
    outputs = [state]
    for t in range(x.shape[1]):
        assert x[0, t] > 0
        state = jnp.tanh(state + x[:, t] / 9)
        outputs.append(state)
    second = [output * index for index, output in enumerate(outputs)]
    stacked = jnp.stack(second, axis=1)
    flat = jnp.concatenate([row * 2 for row in x])
    return stacked @ stacked.T, outputs[-1], len(outputs), flat, outputs + [state]


def shrinking(x):
    n, halvings = len(x), 0
    while n > 1:
        n, halvings = n // 2, halvings + 1
    return halvings, len(x) if x.sum() > 5 else x.shape[1]


def rolled(x):
    rows = []
    for step in range(100):
        x = x * 0.9 + step
        rows.append(x)
    return jnp.stack(rows)


def matching(x):
    match x.shape:
        case (1, _):
            return x[0]
        case (_, 3):
            return x + 2
    return x


@pytest.mark.parametrize(
    "function", [comparisons, arithmetic, shapes, loops, recurrent, shrinking, rolled, matching]
)
def test_staged(round_trip, function):
    model = round_trip(function, MATRIX)
    for x in SAMPLES:
        pairs = zip(jax.tree.leaves(model(x)), jax.tree.leaves(function(x)), strict=True)
        for index, (got, expected) in enumerate(pairs):
            assert np.shape(got) == np.shape(expected)
            np.testing.assert_allclose(got, expected, rtol=1e-5, err_msg=f"item {index}")


def test_a_bounded_list_of_arrays_of_a_free_size(round_trip):
    def function(x):
        steps = [x]
        while x.max() > 1:
            steps.append(x := x / 2)
        return jnp.stack(steps), jnp.stack(steps).mean(0)

    model = round_trip(function, MATRIX, max_list_length=8)
    for x in SAMPLES:
        jax.tree.map(np.testing.assert_allclose, model(x), function(x))


def test_errors_that_depend_on_a_size(round_trip):
    def function(x):
        if len(x) == 2:
            raise ValueError(f"bad shape {x.shape}")
        return 6 // (len(x) - 1)

    model = round_trip(function, MATRIX)
    assert model(SAMPLES[1]) == 3
    with pytest.raises(ZeroDivisionError):
        model(SAMPLES[0])
    with pytest.raises(ValueError, match=r"bad shape \(2, 1\)"):
        model(SAMPLES[2])


@jax.jit
def jitted(x):
    return x + 1 if x.shape[0] == 1 else x


@dy2st.not_to_static
def not_rewritten(x):
    return x + 1 if x.shape[0] - 1 else x


def handles_an_error_of_tracing(x):
    try:
        return x * len("ab" * len(x))
    except TypeError:
        return x


def fails_only_at_other_sizes(x):
    return x @ jnp.ones(3) if x.shape[1] == 3 else x[:, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jitted(x),
        not_rewritten,
        handles_an_error_of_tracing,
        fails_only_at_other_sizes,
        lambda x: x * len(set(x.shape)),
        lambda x: x * x.shape.count(1),
        lambda x: x * {1: 5}.get(len(x), 0),
        lambda x: x * np.array_equal(x.shape, (1, 2)),
        lambda x: x * len(list(filter(None, [len(x) - 1]))),
        lambda x: x * len(list(itertools.groupby(x.shape))),
        lambda x: x * len(str(len(x))),
        lambda x: jnp.stack([row * 2 for row in x if row[0] > 1]),
    ],
)
def test_refused(round_trip, function):
    with pytest.raises(ConversionError, match="test_free_sizes.py"):
        round_trip(function, MATRIX)
    size = jax.export.symbolic_shape("n")[0]
    assert size != 1 and hash(size) and f"{size}" == "n"  # JAX's class is as it was.


def test_unnamed_sizes_are_shared_only_if_they_must_be(round_trip):
    one, three = SAMPLES[:2]
    assert round_trip(lambda x, y: x.sum() + y.sum(), MATRIX, MATRIX)(one, three) == 48
    model = round_trip(lambda x, y: x.sum(1) + y.sum(1), MATRIX, MATRIX)
    assert model(one, three[:1]).tolist() == [9]
    with pytest.raises(ValueError, match="'axis0' is 1 in input 'x'"):
        model(one, three)


def test_constraints(round_trip):
    positions, spec = jnp.arange(4.0), InputSpec(["length"])

    def function(x):
        return x + positions[: len(x)]

    with pytest.raises(ConversionError, match="constraints="):
        round_trip(function, spec)
    model = round_trip(function, spec, constraints=["length <= 4"])
    assert model(jnp.ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="length <= 4"):
        model(jnp.ones(5))
    first = round_trip(lambda x: x[:3] @ positions[1:], spec, constraints="length - 3 >= 0")
    assert first(jnp.ones(6)) == 6
    with pytest.raises(ValueError, match="length is 2"):
        first(jnp.ones(2))
