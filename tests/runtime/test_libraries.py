import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dy2st
from tests.modes import Box, check_compiles, check_falls_back, compiles, each, outcome

X = jnp.sin(jnp.arange(12.0)).reshape(4, 3)


def shrink(x):
    while jnp.abs(x).max() > 0.5:
        x = x * 0.7
    return x


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.calls = nnx.Variable(jnp.array(0))

    def __call__(self, x):
        self.calls[...] += 1
        if x.max() > 1:
            x = self.norm(x)
        return shrink(self.linear(x))


def arrays(*models):
    leaves = jax.tree.leaves([nnx.state(model) for model in models])
    return [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


@compiles
def test_nnx_sequential_of_user_modules(static):
    rngs = nnx.Rngs(0)
    shared = Block(rngs)
    model = nnx.Sequential(shared, shrink, nnx.Dropout(0.5, rngs=rngs), Block(rngs), shared)
    f = static(model)
    return [f(X * scale) for scale in (1, 5, 3)], arrays(model)


@compiles
def test_nnx_sow_and_decorated_call(static):
    class Net(nnx.Module):
        def __init__(self):
            self.linear, self.rngs, self.steps = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Rngs(1), 0

        @static
        def __call__(self, x):
            self.steps += 1
            y = self.linear(x) + jax.random.normal(self.rngs(), (2,))
            self.sow(nnx.Intermediate, "hidden", y)
            return y if y.sum() > 0 else -y

    model = Net()
    outputs = [model(X) for _ in range(3)]
    gradient = nnx.grad(lambda m: m.linear(X).sum())(model)
    return outputs, model.hidden.get_value(), model.steps, jax.tree.leaves(gradient)


@compiles
def test_nnx_grad_outside_a_stateful_static_method(static):
    class Net(Block):
        __call__ = static(Block.__call__)

    model = Net(nnx.Rngs(0))
    gradient = nnx.grad(lambda m: (m(X * 5) ** 2).sum())(model)
    return jax.tree.leaves(gradient), nnx.jit(lambda m: m.linear(X))(model), arrays(model)


def test_conv_model_trains_to_the_same_losses():
    class ConvNet(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(1, 2, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(2, use_bias=False, rngs=rngs)
            self.drop = nnx.Dropout(0.2, rngs=rngs)
            self.head = nnx.Linear(2, 3, rngs=rngs)

        def forward(self, x, target=None):
            hidden = self.drop(nnx.relu(self.norm(self.conv(x)))).mean((1, 2))
            print(f"activations {jax.lax.stop_gradient(hidden).mean():.2f}")
            logits = self.head(hidden)
            if target is not None:
                return logits, optax.softmax_cross_entropy_with_integer_labels(
                    logits, target
                ).mean()
            return logits

    def scenario(static):
        model = ConvNet(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))

        @static
        def step(x, y):
            loss_of = lambda m: m.forward(x, y)[::-1]
            (loss, logits), grads = nnx.value_and_grad(loss_of, has_aux=True)(model)
            optimizer.update(model, grads)
            metrics.update(loss=loss, logits=logits, labels=y)
            return loss

        x, y = jax.random.normal(jax.random.key(0), (6, 5, 5, 1)), jnp.arange(6) % 3
        losses = [step(x, y) for _ in range(4)]
        assert getattr(step, "trace_count", 1) == 1
        return losses, metrics.compute(), static(model.forward)(x).shape

    check_compiles(scenario, rtol=1e-5, atol=1e-4)


@compiles
def test_equinox_filter_grad_inside_and_outside(static):
    class Net(eqx.Module):
        layers: list
        gain: float

        def __call__(self, x):
            for layer in self.layers:
                x = shrink(layer(x)) * self.gain
            return x

    keys = jax.random.split(jax.random.key(0))
    net = Net([eqx.nn.Linear(3, 3, key=k) for k in keys], 4.0)
    optimizer = optax.adam(0.01)

    def loss(net, x):
        return (eqx.nn.Sequential([eqx.nn.Lambda(net)])(x) ** 2).sum()

    @static
    def step(net, state, x):
        value, grads = eqx.filter_value_and_grad(loss)(net, x)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(net, updates), state, value

    state, losses = optimizer.init(eqx.filter(net, eqx.is_array)), []
    for _ in range(3):
        net, state, value = step(net, state, X[1])
        losses.append(value)
    return losses, jax.tree.leaves(eqx.filter_grad(static(loss))(net, X[2])), net.gain


@compiles
def test_linen_apply(static):
    class Net(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(self.width)(x))
            if x.max() > 1:
                x = shrink(x)
            return nn.Dense(2)(x)

    net = Net(4)
    variables = net.init(jax.random.key(0), X, True)

    @static
    def f(variables, x, train):
        return net.apply(variables, x, train, mutable=["batch_stats"])

    return f(variables, X, True), f(variables, X / 9, False)


@compiles
def test_registered_pytrees(static):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class State:
        value: jax.Array
        name: str = dataclasses.field(metadata={"static": True})

    @static
    def f(state, matrix):
        while state.value.sum() < 20:
            state = dataclasses.replace(state, value=matrix @ state.value)
        return jax.tree.map(lambda v: v if v.sum() > 25 else -v, state)

    from jax.experimental import sparse

    return [f(State(jnp.ones(2), "s"), sparse.BCOO.fromdense(jnp.eye(2) * k)) for k in (2, 3)]


def piecewise(x):
    steps = 0
    while x < 10:
        x = x * x if x > 2 else x + jnp.sqrt(x)
        steps += 1
        if steps > 5:
            return -x
    return x


INSIDE = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones(()),)),
    "vjp": lambda f: lambda x: jax.vjp(f, x)[1](jnp.ones(())),
    "value_and_grad": jax.value_and_grad,
    "hessian": lambda f: lambda x: jax.grad(jax.grad(f))(x),
}


@pytest.mark.parametrize("name", INSIDE)
def test_autodiff_inside_and_outside(name):
    transform = INSIDE[name]
    check_compiles(lambda static: each(static(lambda x: transform(piecewise)(x)), 0.5, 3.0, 1e-9))
    check_compiles(lambda static: each(transform(static(piecewise)), 0.5, 3.0, 1e-9))


STAGING = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: jax.lax.cond(x > 0, f, jnp.negative, x),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x * 30]))[0],
}


@pytest.mark.parametrize("name", STAGING)
def test_staging_transformations_inside_and_outside(name):
    transform, x = STAGING[name], jnp.array(0.5)
    inside = dy2st.to_static(lambda x: transform(piecewise)(x), full_graph=True)
    for function in (
        inside,
        transform(dy2st.to_static(piecewise)),
        transform(dy2st.convert(piecewise)),
    ):
        np.testing.assert_allclose(
            jax.value_and_grad(function)(x), jax.value_and_grad(piecewise)(x), 1e-5
        )
        assert jax.eval_shape(function, x).shape == ()


def test_vmap_equals_a_loop_over_rows_and_gives_no_nan():
    def f(x):
        if x > 0:
            while x < 100:
                x = x * 2
            return jnp.sqrt(x)
        return 0

    rows, static = jnp.array([3.0, 0.0, -1.0, 200.0]), dy2st.to_static(f)
    np.testing.assert_allclose(jax.vmap(static)(rows), [f(row) for row in rows], 1e-6)
    want = [jax.grad(lambda x: f(x) * 1.0)(row) for row in rows]
    np.testing.assert_allclose(jax.vmap(jax.grad(static))(rows), want, 1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: jax.vmap(static)(x).sum())(rows), want, 1e-6)


@compiles
def test_custom_vjp_with_control_flow(static):
    settings = Box(limit=1.0)

    @jax.custom_vjp
    def clipped(x):
        return x if x > 0 else x * 2

    def backward(_, g):
        return (g if g < settings.limit else g * 0 + settings.limit,)

    clipped.defvjp(lambda x: (clipped(x), None), backward)
    inside = static(lambda x: jax.grad(lambda v: clipped(v) * v)(x))
    outside = jax.grad(static(lambda v: clipped(v) * v))
    return each(inside, 0.5, 3.0, -1.0), each(outside, 0.5, 3.0, -1.0)


@compiles
def test_wrappers_made_outside(static):
    box = Box(gain=2.0)

    def loss(x):
        return x * x * box.gain if x > 0 else -x

    @functools.singledispatch
    def size(value):
        return box.gain

    @size.register
    def _(value: str):
        return len(value)

    @functools.cache
    def table(n):
        return jnp.arange(n)

    gradient = jax.grad(loss)
    f = static(lambda x: gradient(x) + size(x) + size("abc") + table(3))
    before = each(f, 1.0, -1.0)
    box.gain = 5.0
    return before, each(f, 1.0, -1.0)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_no_tracer_leaks_into_an_object(transform):
    box = Box(last=jnp.array(0.0))

    @dy2st.to_static
    def f(x):
        box.last = x * 2
        return x

    with pytest.raises(dy2st.ConversionError, match="writing to box.last"):
        transform(f)(jnp.array(1.0))
    assert box.last == 0


@compiles
def test_functions_and_methods_under_nnx_jit(static):
    class Net(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

        @nnx.jit
        def __call__(self, x):
            return self.norm(x)

    net, twice = Net(), nnx.jit(lambda net, x: net(net(x)))

    @static
    def f(x):
        return net(x) if x.sum() > 0 else twice(net, x)

    return each(f, [[1.0, 2.0], [3.0, 5.0]], [[1.0, -9.0], [0.0, 2.0]]), net.norm.mean[...]


class Tower(nnx.Module):
    def __init__(self, height):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(height)])
        self.heads = nnx.Dict(a=nnx.Linear(2, 1, rngs=rngs), b=nnx.Linear(2, 3, rngs=rngs))


def test_taking_one_layer_from_an_nnx_container_reads_no_other():
    f = dy2st.to_static(lambda model, x: model.heads["a"](model.layers[-1](x)), full_graph=True)
    assert len(f.jaxpr(Tower(20), jnp.ones(2)).jaxpr.invars) == 5


@compiles
def test_nnx_list_that_changes_between_calls(static):
    model, results = Tower(18), []

    @static
    def f(x, pick):
        for index in range(len(model.layers)):
            x = model.layers[index](x)
        for layer in model.layers[:2]:
            x = layer(x)
        return model.layers[pick](x), [layer.bias[...] for layer in model.layers]

    for _ in range(3):
        results += [outcome(f, jnp.ones(2), pick) for pick in (0, 19)]
        model.layers.insert(0, nnx.Linear(2, 2, rngs=nnx.Rngs(len(model.layers))))
    return results


@compiles
def test_an_array_picks_a_layer_from_an_nnx_list(static):
    model = Tower(3)
    f = static(lambda x, pick: model.layers[int(pick)](x))
    return each(f, *(([1.0, 2.0], pick) for pick in (0, 2, -1, 3, -4)))


def test_a_refusal_inside_an_nnx_list_names_the_users_line():
    model = Tower(3)

    def f(x, pick):
        return model.layers[int(pick) :][0](x)

    check_falls_back(lambda static: each(static(f), ([1.0, 2.0], 1), ([1.0, 2.0], 2)))
    with pytest.raises(dy2st.ConversionError, match=r"test_libraries.py.*\n.*int\(pick\)"):
        dy2st.to_static(f, full_graph=True)(jnp.ones(2), jnp.array(1))


@compiles
def test_a_jitted_function_gets_the_very_object_as_a_static_argument(static):
    chosen, other = Box(scale=2.0), Box(scale=3.0)
    scaled = jax.jit(lambda x, box: x * box.scale if box is chosen else -x, static_argnums=1)
    call = static(lambda x, box: scaled(x, box))
    return [call(X, box) for box in (chosen, other, chosen)]


def _stepper():
    class Stepper:
        def __init__(self):
            self.scale, self.calls, self.options = 2.0, 0, {"shift": 1.0}

        @functools.partial(jax.jit, static_argnums=0)
        def step(self, x):
            return x * self.scale + self.options["shift"]

    return Stepper()


@pytest.mark.parametrize("is_traced_before", [False, True])
def test_a_changed_static_argument_is_as_stale_as_in_eager_mode(is_traced_before):
    def scenario(static):
        @static
        def run(stepper, x):
            stepper.scale += 1
            stepper.calls += x.sum()
            return stepper.step(x)

        stepper = _stepper()
        if is_traced_before:
            stepper.step(X)
        results = [run(stepper, X) for _ in range(3)]
        return results, stepper.step(X), stepper.scale, "__getattribute__" in vars(type(stepper))

    check_compiles(scenario)


def test_a_static_argument_with_a_changed_part_is_left_to_python():
    def run(stepper, x):
        stepper.options["shift"] = 5.0
        return stepper.step(x)

    stepper = _stepper()
    with pytest.warns(dy2st.FallbackWarning, match=r"changing \.options"):
        assert (dy2st.to_static(run)(stepper, X) == run(_stepper(), X)).all()
    assert (stepper.step(X) == X * 2 + 5).all()
