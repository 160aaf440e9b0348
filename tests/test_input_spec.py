import collections
import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import InputSpec, to_static


@pytest.fixture(params=[True, False], ids=["static", "eager"])
def either_mode(request):
    with dy2st.enable_to_static_guard(request.param):
        yield


def test_spellings_give_equal_specs():
    spec = InputSpec([None, 3, "n"], "bfloat16", "x")
    assert spec == InputSpec((-1, np.int64(3), "n"), jnp.bfloat16, name="x")
    assert spec == pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec)
    assert repr(spec) == "InputSpec([None, 3, 'n'], 'bfloat16', 'x')"
    assert InputSpec.from_array(np.zeros((2, 5), np.int8)) == InputSpec([2, 5], "int8")
    assert InputSpec([]).dtype == np.float32


@pytest.mark.parametrize(
    "args, error, text",
    [
        ((3,), TypeError, "list of sizes"),
        (("batch",), TypeError, "list of sizes"),
        (([2.0],), TypeError, "not 2.0"),
        (([True],), TypeError, "not True"),
        (([-2],), ValueError, "cannot be -2"),
        ((["2*n"],), ValueError, "identifier"),
        (([1], "flaot32"), TypeError, "flaot32"),
        (([1], str), TypeError, "numeric or boolean"),
        (([1], None), TypeError, "numeric or boolean"),
        (([1], "float32", ""), TypeError, "non-empty"),
    ],
)
def test_a_bad_spec_is_named(args, error, text):
    with pytest.raises(error, match=text):
        InputSpec(*args)


def test_each_call_is_checked(either_mode):
    @to_static(input_spec=[InputSpec([None, 3]), InputSpec([], "int32", "count")])
    def scale(x, n=2):
        return x * n

    assert scale(jnp.ones((2, 3))).sum() == 12
    assert scale(n=3, x=np.ones((1, 3), np.float32)).sum() == 9
    with pytest.raises(ValueError, match=r"'x' must have shape \[None, 3\], but got \[2, 4\]"):
        scale(jnp.ones((2, 4)))
    with pytest.raises(ValueError, match=r"but got \[3\]"):
        scale(x=jnp.ones(3))
    with pytest.raises(TypeError, match="'x' must have dtype float32, but got int32"):
        scale(jnp.ones((2, 3), jnp.int32))
    with pytest.raises(TypeError, match="'count' must have dtype int32, but got a Python float"):
        scale(jnp.ones((2, 3)), 0.5)
    with pytest.raises(TypeError, match="'x' must be an array .* but got list"):
        scale([[1.0, 2.0, 3.0]])


def test_shared_sizes_in_nested_specs(either_mode):
    Pair = collections.namedtuple("Pair", "a b")

    @to_static(input_spec=[{"ids": InputSpec(["n"]), "pair": (InputSpec(["n"]), None)}])
    def total(batch):
        return batch["ids"] + batch["pair"][0] * batch["pair"][1]

    two, three = jnp.ones(2), jnp.ones(3)
    assert total({"ids": two, "pair": Pair(two, 4)}).tolist() == [5, 5]
    with pytest.raises(ValueError, match="'batch.pair.0' .* 'n' is 2 in input 'batch.ids'"):
        total({"ids": two, "pair": (three, 4)})
    with pytest.raises(TypeError, match=r"keys \['ids', 'pair'\], but got the keys \['ids'\]"):
        total({"ids": two})
    with pytest.raises(TypeError, match="'batch.pair' must be a list or tuple of 2 items"):
        total({"ids": two, "pair": (two,)})


def test_methods_and_objects(either_mode):
    class Net:
        @to_static(input_spec=[InputSpec([2])])
        def method(self, x):
            return x + 1

        @classmethod
        @to_static(input_spec=InputSpec([2]))
        def of_class(cls, x):
            return x + 1

        def forward(self, x):
            return x + 1

    net = Net()
    model = to_static(net, input_spec={"x": jnp.zeros(2)})
    for call in (net.method, lambda x: Net.method(net, x), Net.of_class, model, model.forward):
        assert call(jnp.ones(2)).tolist() == [2, 2]
        with pytest.raises(ValueError, match=r"'x' must have shape \[2\]"):
            call(jnp.ones(3))


def test_tracers_are_checked():
    square = to_static(lambda x: (x * x).sum(), input_spec=[InputSpec([2])])
    assert jax.jit(jax.grad(square))(jnp.ones(2)).tolist() == [2, 2]
    with pytest.raises(ValueError, match="must have shape"):
        jax.jit(square)(jnp.ones(3))


@pytest.mark.parametrize(
    "spec, error, text",
    [
        ([InputSpec([1])] * 2, ValueError, r"2 items, but the positional parameters are \['x'\]"),
        ({"y": InputSpec([1])}, ValueError, r"names \['y'\]"),
        ([None, 3], TypeError, "list or dict of InputSpec"),
        ("float32", TypeError, "list or dict of InputSpec"),
    ],
)
def test_specs_that_do_not_fit_the_function_fail_at_once(spec, error, text):
    with pytest.raises(error, match=text):
        to_static(lambda x: x, input_spec=spec)
