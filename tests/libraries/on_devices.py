"""Tests that need four devices. `test_devices.py` runs them in a process of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dy2st
from tests.modes import check_compiles, compiles, falls_back

ROWS = np.arange(8.0, dtype=np.float32)


def mesh(size, kind=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:size]), ("data",), axis_types=(kind,))


def placed(x):
    return x, sorted(device.id for device in x.devices())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_one_function_prints_under_no_mesh_and_under_two(kind):
    def scenario(static):
        @static
        def step(x):
            print("total", x.sum())
            return x + 1

        results = [step(jnp.asarray(ROWS))]
        for size in (2, 4, 2):
            with jax.set_mesh(mesh(size, kind)):
                results += [step(jnp.asarray(ROWS)), placed(step(jax.device_put(ROWS, P("data"))))]
        return results

    check_compiles(scenario)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_rows_are_indexed_and_moved(kind):
    def move(x, by):
        x = x.reshape(8, 2, 3)
        return x.at[:, 0].set(x[:, 0, ::-1]), jnp.roll(x[:, 1], by % 3, 1)[:, by]

    with jax.set_mesh(mesh(4, kind)):
        rows = jax.device_put(ROWS[:, None] + ROWS[:6], P("data"))
        check_compiles(lambda static: static(move)(rows, jnp.array(2)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arguments_from_two_meshes(kind):
    def scenario(static):
        normalize = static(lambda x: jax.nn.softmax(x * 2))
        shardings = [NamedSharding(mesh(size, kind), P("data")) for size in (2, 4, 2)]
        return [placed(normalize(jax.device_put(ROWS, sharding))) for sharding in shardings]

    check_compiles(scenario)


@compiles
def test_pmap_of_two_sizes(static):
    center = jax.pmap(static(lambda x: x - jax.lax.pmean(x, "rows")), axis_name="rows")
    return center(ROWS[:4]), center(ROWS[:2])


@compiles
def test_branches_and_loops_mix_split_and_whole_arrays(static):
    @static
    def mixed(x):
        kept = x if x.sum() > 0 else jnp.zeros(8)
        total = jnp.zeros(8)
        while total.sum() < 50:
            total = total + abs(x)
        for _ in range(20):
            kept = kept * 0.9 + total
        return kept, total

    with jax.set_mesh(mesh(4, AxisType.Explicit)):
        results = [mixed(jax.device_put(rows, P("data"))) for rows in (ROWS, -ROWS)]
        return results, results[0][0].sharding.spec == P("data")


def halved(x):
    steps = 0
    while x.max() > 1:
        x, steps = x / 2, steps + 1
    return x + steps if x.min() > 0.6 else jnp.zeros(2)


def test_each_shard_takes_its_own_path():
    def sharded(x):
        return jax.shard_map(halved, mesh=mesh(4), in_specs=P("data"), out_specs=P("data"))(x)

    expected = np.concatenate([halved(jnp.asarray(pair)) for pair in ROWS.reshape(4, 2)])
    np.testing.assert_allclose(
        dy2st.to_static(sharded, full_graph=True)(jnp.asarray(ROWS)), expected
    )
    inside = dy2st.to_static(halved, full_graph=True)
    around = jax.shard_map(inside, mesh=mesh(4), in_specs=P("data"), out_specs=P("data"))
    np.testing.assert_allclose(around(jnp.asarray(ROWS)), expected)


def picks(x, limit):
    return x[1] if x[3] > limit else x[2]


def searches(x, limit):
    for item in x:
        if item > limit:
            break
    return item


def test_each_shard_tests_a_shared_array():
    x, limits = jnp.arange(40.0), jnp.array([1.0, 12.0, 2.0, 50.0])
    for function in (picks, searches):
        static = dy2st.to_static(function, full_graph=True)
        each = jax.shard_map(
            lambda x, limit, static=static: static(x, limit[0])[None],
            mesh=mesh(4),
            in_specs=(P(), P("data")),
            out_specs=P("data"),
        )
        np.testing.assert_array_equal(each(x, limits), [function(x, limit) for limit in limits])


@compiles
def test_shard_map_inside_with_a_gradient(static):
    def loss(x):
        mean = jax.shard_map(
            lambda x: jax.lax.pmean(x**2, "data"), mesh=mesh(4), in_specs=P("data"), out_specs=P()
        )
        return mean(x).sum() if x.sum() > 0 else x.sum()

    return static(loss)(jnp.asarray(ROWS)), jax.grad(static(loss))(jnp.asarray(ROWS))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_what_the_passes_write_inside_a_shard_map_varies_too(kind):
    def shard(x):
        whole, total = x.astype(int), 0.0
        for i in range(40):
            total += x[i] * (whole[i] % 2)
        loss = jnp.maximum(x, 0).mean() + x.max() + jnp.sort(x + 0.0)[whole[0] // 4] + total
        return jax.lax.pmean(loss, "data")

    def sharded(x):
        return jax.shard_map(shard, mesh=mesh(4, kind), in_specs=P("data"), out_specs=P())(x)

    x = jax.device_put(jnp.sin(jnp.arange(20_000.0)) * 9, NamedSharding(mesh(4, kind), P("data")))
    got = dy2st.to_static(sharded, full_graph=True)(x)
    np.testing.assert_allclose(got, jax.jit(sharded)(x), rtol=1e-5)


@compiles
def test_device_put_with_a_sharding(static):
    sharding = NamedSharding(mesh(4), P("data"))
    return placed(static(lambda x: jax.device_put(x * 2, sharding))(jnp.asarray(ROWS)))


@compiles
def test_a_constraint_on_a_mesh_of_one_device(static):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[2:3]), ("data",)), P())
    return placed(static(lambda x: jax.lax.with_sharding_constraint(x * 2, sharding))(jnp.ones(2)))


@falls_back
def test_device_put_moves_the_result(static):
    target = jax.devices()[2]
    return placed(static(lambda x: jax.device_put(x * 2, target))(jnp.ones(2)))


@falls_back
def test_a_default_device_inside(static):
    target = jax.devices()[2]

    @static
    def made(x):
        with jax.default_device(target):
            return jnp.ones(2) * 2

    return placed(made(jnp.ones(2)))


@falls_back
def test_arguments_on_two_devices_after_a_call_on_one(static):
    both = static(lambda a, b: (a + 1, b + 1))
    first, second = (jax.device_put(jnp.ones(2), device) for device in jax.devices()[:2])
    calls = [both(first, first), both(first, second), both(second, second), both(second, first)]
    return [[placed(x) for x in pair] for pair in calls]
