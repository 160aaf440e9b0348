"""The exact text of each kind of refusal. To accept new text, run with DY2ST_UPDATE_SNAPSHOTS=1."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import dy2st
from dy2st.errors import Reason

PROGRAMS = {
    Reason.NEEDS_VALUE: "return jnp.trim_zeros(x)",
    Reason.LIBRARY_ERROR: "return jnp.zeros(x.argsort())",
    Reason.IMPURE_CALL: "return x * time.time()",
    Reason.OPAQUE_OBJECT: "LOCAL.last = x",
    Reason.UNSTABLE_LOOP: "while x.sum() < 9:\n        x = jnp.stack([x, x])\n    return x",
    Reason.UNKNOWN_CONTENTS: "seen = {1}\n    if x[0] > 0:\n        seen.clear()\n    return len(seen)",
    Reason.UNCERTAIN_ALIAS: "own = TABLE if x[0] > 0 else [x[0]]\n    own[0] = x[1]",
    Reason.ITERATOR: "rest = iter([1, 2])\n    return next(rest) if x[0] > 0 else 0",
    Reason.RECURSION: "return x if x[0] < 1 else print(x) or 2 * f(x / 2)",
    Reason.NOT_REWRITTEN: "return locals()['x'] if x[0] > 0 else -x",
    Reason.UNSUPPORTED: "return (item for item in x)",
    Reason.UNDER_TRANSFORMATION: "TABLE[0] = x",
    Reason.UNCUT_LIST: "return [item for item in x if item > 0]",
    Reason.UNBOUNDED_LIST: "seen = []\n    while x[0] < 9:\n        seen.append(x := x * 2)\n    return len(seen)",
    Reason.TOO_LARGE: "return jnp.tile(x, 5000).tolist()",
}
UNDER_JIT = (Reason.UNDER_TRANSFORMATION, Reason.UNCUT_LIST, Reason.UNBOUNDED_LIST)
HEADER = """import threading, time
import jax, jax.numpy as jnp
LOCAL, TABLE = threading.local(), [1.0]
def f(x):
    """


@pytest.mark.parametrize("reason", Reason, ids=lambda reason: reason.name)
def test_text_matches_its_snapshot_and_the_manual_has_an_entry(reason, load_module):
    module = load_module(HEADER + PROGRAMS[reason] + "\ncall = lambda g, x: g(x)\n")
    static = dy2st.to_static(module.f, full_graph=True)
    with pytest.raises(dy2st.ConversionError) as caught:
        module.call(jax.jit(static) if reason in UNDER_JIT else static, jnp.ones(2))
    kind = reason.name.lower().replace("_", "-")
    text = str(caught.value).replace(module.__file__, "model.py") + "\n"
    snapshot = Path(__file__).with_name("refusals") / f"{kind}.txt"
    if os.environ.get("DY2ST_UPDATE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert f"[{kind}]" in text
    assert text == snapshot.read_text()
    assert f"`{kind}`" in (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
