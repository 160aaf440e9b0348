import asyncio
import copy
import functools
import inspect
import logging
import os
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, compiles, each

ONE = jnp.array(1.0)


@dy2st.to_static
def magnitude(x: jax.Array, scale: float = 1.0) -> jax.Array:
    """The size of x."""
    return x * scale if x > 0 else -x * scale


class Gate:
    def __init__(self, level):
        self.level = jnp.array(level)

    @dy2st.to_static
    def apply(self, x):
        """Cut at the level."""
        return x if x < self.level else self.level


class Pool:
    """Average pooling."""

    def forward(self, x):
        def pooled(window):
            return x.reshape(1, 2, window, 2, window).mean((2, 4))

        return pooled(2)


class Dense:
    def __init__(self):
        self.w, self.b = jnp.sin(jnp.arange(12.0)).reshape(4, 3), jnp.ones(3)

    def __call__(self, x):
        output = jax.nn.relu(x @ self.w + self.b)
        return output, output.mean()


@pytest.mark.parametrize(("model", "shape"), [(Pool(), (1, 4, 4)), (Dense(), (2, 4))])
def test_model_objects_agree_under_the_guard(model, shape):
    static, x = dy2st.to_static(model, full_graph=True), jax.random.normal(jax.random.key(0), shape)
    with dy2st.enable_to_static_guard(False):
        eager = static(x)
    assert static.trace_count == 0
    with dy2st.enable_to_static_guard(True):
        compiled = static(x)
    assert static.trace_count == 1
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), compiled, eager)


def test_an_object_and_its_static_form_share_state():
    model = Dense()
    static = dy2st.to_static(model)
    static.b = jnp.full(3, 7.0)
    assert model.b is static.b and static.__wrapped__ is model
    assert static(jnp.zeros(4))[1] == 7


@compiles
def test_kinds_of_target(static):
    @static
    class Decorated(Box):
        def forward(self, x):
            return x * self.k if x > 0 else x

    class Kinds:
        k = 3

        @static
        @staticmethod
        def a(x):
            return x if x > 0 else 0 * x

        @classmethod
        @static
        def b(cls, x):
            return cls.a(x) * cls.k

        @static
        @classmethod
        def c(cls, x):
            return cls.b(x) + 1

        @static
        @property
        def d(self):
            return self.c(self.x)

        @property
        @static
        def e(self):
            return self.d if self.d > 2 else -self.d

    kinds, pool = Kinds(), static(Pool())
    kinds.x = ONE
    targets = [
        Decorated(k=2).forward,
        kinds.a,
        Kinds.b,
        kinds.c,
        static(functools.partial(magnitude, scale=2)),
    ]
    nested = static(static(lambda x: pool.forward(x * jnp.ones((1, 4, 4))) + magnitude(x)))
    return [each(f, 1.0, -1.0) for f in (*targets, nested, static(jnp.tanh))], kinds.d, kinds.e


def test_static_object_with_only_forward_is_callable_inside_a_trace():
    pool = dy2st.to_static(Pool())
    assert dy2st.to_static(lambda x: pool(x), full_graph=True)(jnp.ones((1, 4, 4))).shape == (
        1,
        2,
        2,
    )


@pytest.mark.parametrize("target", [3, "text", [magnitude], jnp.ones(2), Box])
def test_what_is_not_callable_is_a_type_error(target):
    with pytest.raises(TypeError, match="not callable"):
        dy2st.to_static(target)


def test_name_docstring_and_signature_are_kept():
    assert (magnitude.__name__, magnitude.__doc__) == ("magnitude", "The size of x.")
    assert inspect.signature(magnitude) == inspect.signature(magnitude.__wrapped__)
    bound = Gate(1.0).apply
    assert (bound.__name__, bound.__doc__, bound.__module__) == (
        "apply",
        "Cut at the level.",
        __name__,
    )
    assert list(inspect.signature(bound).parameters) == ["x"]
    assert list(inspect.signature(dy2st.to_static(Dense())).parameters) == ["x"]
    assert bound.__wrapped__(ONE * 3) == 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_and_pickles_work(clone):
    gate, dense, undecorated = Gate(2.0), dy2st.to_static(Dense()), dy2st.to_static(each)
    gate.apply(ONE), dense(jnp.ones(4))
    assert clone(magnitude)(-ONE) == 1
    assert clone(gate).apply(ONE * 5) == clone(gate.apply)(ONE * 5) == 2
    assert clone(dense)(jnp.ones(4))[1] == dense(jnp.ones(4))[1]
    assert clone(undecorated).__wrapped__ is each


def test_code_is_valid_python_without_branches():
    for static in (magnitude, Gate(1.0).apply, dy2st.to_static(lambda x: 1 if x else 2)):
        compile(static.code, "<shown>", "exec")
        assert "_dy2st.choose" in static.code
    assert "def pooled" in dy2st.to_static(Pool()).code


def test_jaxpr_and_lower_change_no_state(capsys):
    box = Box(total=ONE)

    @dy2st.to_static
    def f(x):
        print("ran")
        while x > 1:
            x, box.total = x / 2, box.total + 1
        return x

    assert "while" in str(f.jaxpr(ONE * 8))
    assert "stablehlo.while" in f.lower(ONE * 8).as_text()
    assert (box.total, f.trace_count, capsys.readouterr().out) == (1, 0, "")


def test_each_python_outcome_is_its_own_program():
    f = dy2st.to_static(lambda x, target=None: x if target is None else (x, x - target))
    assert [f(ONE), f(ONE, ONE), f(ONE), f(ONE, target=ONE * 3)] == [1, (1, 0), 1, (1, -2)]
    assert f.trace_count == 3


def test_shapes_dtypes_and_settings_get_their_own_programs():
    f = dy2st.to_static(lambda x: x * x.size + 1)
    arrays = [jnp.ones(2), jnp.ones(3), jnp.ones(2, int)] * 2
    assert [f(x).tolist() for x in arrays] == [[3, 3], [4, 4, 4], [3, 3]] * 2
    assert f.trace_count == 3
    with jax.default_matmul_precision("highest"):
        f(arrays[0])
    assert f.trace_count == 4


def test_explain_and_the_logger_give_causes(caplog):
    @dy2st.to_static
    def f(x, mode):
        if mode == "double":
            x = x * 2
        for _ in range(3):
            x = x + 1
        for _ in range(100):
            x = jnp.sin(x)
        while x.sum() > 1:
            x = x / 2
        return x

    assert "not been traced" in f.explain()
    with caplog.at_level(logging.INFO, "dy2st"):
        f(ONE, "double"), f(ONE, "single"), f(jnp.ones(2), "single")
    causes = ["the first call", "mode has another value", "x has another shape or dtype"]
    assert [record.getMessage() for record in caplog.records] == [f"tracing f: {c}" for c in causes]
    for text in [
        *causes,
        'if mode == "double":\n  branch left in Python',
        "for _ in range(3):\n  loop unrolled: it has only 3 trips",
        "for _ in range(100):\n  loop rolled into scan",
        "while x.sum() > 1:\n  loop staged as while_loop",
    ]:
        assert text in f.explain()


def test_switches():
    f = dy2st.declarative(lambda x: x + 1)
    try:
        dy2st.ProgramTranslator().enable(False)
        f(ONE)
        assert f.trace_count == 0
        with dy2st.enable_to_static_guard(True):
            f(ONE)
        assert f.trace_count == 1
    finally:
        dy2st.enable_to_static(True)
    with pytest.raises(TypeError):
        dy2st.enable_to_static("no")


def test_environment_variable_starts_with_translation_off():
    code = "import dy2st; f = dy2st.to_static(abs); f(-1); print(f.trace_count)"
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"DY2ST_DISABLE": "1"}, capture_output=True
    )
    assert run.stdout.strip() == b"0"


def test_the_guard_is_per_thread_and_per_task():
    def compiles_now():
        f = dy2st.to_static(lambda x: x + 1)
        f(ONE)
        return f.trace_count == 1

    async def task(flag):
        with dy2st.enable_to_static_guard(flag):
            await asyncio.sleep(0)
            return compiles_now()

    async def both():
        return await asyncio.gather(task(False), task(True))

    assert asyncio.run(both()) == [False, True]
    seen = []
    with dy2st.enable_to_static_guard(False):
        thread = threading.Thread(target=lambda: seen.append(compiles_now()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_not_to_static_and_ignore_module_trace_without_rewriting(load_module):
    text = "GAIN = 2\ndef scale(x):\n    return x * GAIN\ndef sign(x):\n    return 1 if x > 0 else -1\n"
    kept, ignored = load_module(text), load_module(text)
    dy2st.not_to_static(kept.scale), dy2st.not_to_static(kept.sign), dy2st.ignore_module([ignored])
    for module in (kept, ignored):
        f = dy2st.to_static(lambda x: module.scale(x), full_graph=True)
        assert f(ONE) == 2
        module.GAIN = jnp.array(5.0)
        assert f(ONE) == 5
        with pytest.raises(dy2st.ConversionError, match="excluded"):
            dy2st.to_static(lambda x: module.sign(x), full_graph=True)(ONE)


def test_convert_alone():
    converted = dy2st.convert(magnitude)
    assert converted(-2) == 2 and type(converted(-2)) is float
    assert jax.jit(converted)(-ONE) == 1
    assert "jit" not in str(jax.make_jaxpr(converted)(ONE))


def test_donation_and_shardings():
    box = Box(w=jnp.ones(4))
    kept, old = jnp.ones(4), box.w

    @dy2st.to_static(donate_argnames="box")
    def step(box, x):
        box.w = box.w + x

    step(box, kept)
    assert old.is_deleted() and not kept.is_deleted() and box.w.tolist() == [2] * 4
    with pytest.raises(ValueError, match="missing"):
        dy2st.to_static(magnitude, donate_argnames=["missing"])


def test_shardings_are_applied_on_several_devices(tmp_path):
    (tmp_path / "run.py").write_text(
        """
import jax, jax.numpy as jnp, numpy as np, dy2st
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()), ("d",))
rows, whole = NamedSharding(mesh, P("d")), NamedSharding(mesh, P())
@dy2st.to_static(in_shardings=(rows, None), out_shardings={"y": whole, "z": None}, full_graph=True)
def f(x, scale):
    while x.sum() < 100:
        x = x * scale["k"]
    print(int(x.sum()))
    return {"y": x, "z": x + 1}
result = f(jnp.ones(8), {"k": jnp.array(2.0)})
print(result["y"].sharding.spec == P(), result["z"].sharding.spec == P("d"))
"""
    )
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, tmp_path / "run.py"], env=env, capture_output=True, text=True
    )
    assert run.stdout.split() == ["128", "True", "True"], run.stderr


def test_persistent_compilation_cache_hits_in_a_new_process(tmp_path):
    (tmp_path / "run.py").write_text(
        """
import sys, jax, jax.numpy as jnp, numpy as np, dy2st
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, events = jnp.asarray(np.ones(3, "f4")), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
@dy2st.to_static
def f(x):
    a = b = c = x
    while x.sum() < 100:
        if x[0] > 3:
            a, b, c = b + 1, c * 2, a - 1
        x = x * 2
    return {"a": a, "b": b, "c": c}
f(x)
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    )
    command = [sys.executable, tmp_path / "run.py", tmp_path / "cache"]
    runs = [subprocess.run(command, capture_output=True, text=True).stdout.split() for _ in "ab"]
    assert runs == [["0", "1"], ["1", "0"]]
