"""Saved models outlive JAX's own reader, and `dy2st upgrade` renews them."""

import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import InputSpec
from dy2st.__main__ import main
from dy2st.export import container, manifest, upgrading
from tests.modes import PLATFORM

X = np.array([[1, 2, 3], [0, 1, 0]], np.float32)
W = np.arange(6).reshape(3, 2) / 4


def age(folder):
    path = folder / "manifest.json"
    fields = json.loads(path.read_text())
    fields["versions"]["jax"] = "0.10.0"
    path.write_text(json.dumps(fields | {"checksum": manifest.checksum(fields)}))


@pytest.fixture
def folder(tmp_path):
    copy = Path(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "model"))
    age(copy)
    return copy


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_is_the_fixture(model):
    np.testing.assert_allclose(model(X)["y"], X @ W / 8)
    np.testing.assert_allclose(model.run({"x": X}, "hidden")[0], X @ W)
    gradient = jax.grad(lambda x: model(x)["y"].sum())(X)
    np.testing.assert_allclose(gradient, np.tile(W.sum(1) / 8, (2, 1)))
    with pytest.raises(ValueError, match=r"too large: 300\.0"):
        model(X * 100)


def test_loading_rests_on_stablehlo_alone(folder, monkeypatch):
    def expired(_):
        raise ValueError("older than the 6-month window")

    monkeypatch.setattr(jax.export, "deserialize", expired)
    model = dy2st.load(folder)
    assert_is_the_fixture(model)
    assert "custom_call" not in jax.jit(lambda x: model(x)["y"]).lower(X).as_text().replace(
        "custom_call @xla_",
        "",  # The callback that raises under `jit`.
    )


def test_the_container_is_read_as_jax_reads_it():
    dtypes = [name for name in container._DTYPES if name != "float0"]
    shape = jax.export.symbolic_shape("n, 2*n + 1")
    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
    with jax.enable_x64(True):
        programs = [
            jax.export.export(jax.jit(lambda *xs: xs[::-1]), platforms=("tpu", "cpu"))(*types),
            jax.export.export(jax.jit(lambda unused, x, n: (x * 2, n)))(1.0, X, 3),
        ]
        programs.append(programs[-1].vjp())
    for exported in programs:
        found = container.read(bytes(exported.serialize()))
        ours, theirs = found.inputs + found.outputs, exported.in_avals + exported.out_avals
        assert [(str(t.shape), t.dtype) for t in ours] == [(str(t.shape), t.dtype) for t in theirs]
        assert found.bytecode == exported.mlir_module_serialized
        assert found.used_inputs == exported.module_kept_var_idx
        assert found.platforms == exported.platforms
        assert found.convention == exported.calling_convention_version
        assert found.has_late_constants == exported.uses_global_constants
        assert not found.needs_jaxs_reader


def test_upgrade(folder, capsys):
    (folder / "tokenizer.json").write_text("mine")
    before = files(folder)
    assert main(["upgrade", str(folder)]) == 0
    assert f"from JAX 0.10.0 for JAX {jax.__version__}" in capsys.readouterr().out
    after = files(folder)
    kept = sorted(name.partition("-")[0] for name in before if before[name] == after.get(name))
    assert kept == ["tokenizer.json", "weights"] and len(after) == len(before)
    assert_is_the_fixture(dy2st.load(folder))
    (program,) = folder.glob("program-*")
    assert jax.export.deserialize(bytearray(program.read_bytes())).has_vjp()
    assert main(["upgrade", str(folder)]) == 0
    assert "already" in capsys.readouterr().out and files(folder) == after


def test_upgrade_keeps_constraints_and_names_what_it_cannot_renew(tmp_path, capsys):
    table = jnp.arange(8.0)

    def solve(x):
        return jnp.linalg.cholesky(jnp.eye(2) * x.sum())[0, 0] + table[: len(x)]

    dy2st.save(solve, tmp_path, [InputSpec(["n"])], PLATFORM, constraints="n <= 8")
    age(tmp_path)
    kernel = "lapack_spotrf" if PLATFORM == "cpu" else "cusolver_potrf"
    for command in ("upgrade", "inspect"):
        assert main([command, str(tmp_path)]) == 0
        assert f"6 months after saving:\n  {kernel}_ffi" in capsys.readouterr().out
    model = dy2st.load(tmp_path)
    assert model(np.ones(4)).tolist() == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="saved for n <= 8"):
        model(np.ones(9))


@pytest.mark.parametrize("good_renames", [1, 3])
def test_a_failed_upgrade_changes_nothing(folder, monkeypatch, capsys, good_renames):
    before, steps = files(folder), iter([os.replace] * good_renames)

    def disk_fills(*paths):
        if not (step := next(steps, None)):
            raise OSError("No space left on device")
        step(*paths)

    monkeypatch.setattr(os, "replace", disk_fills)
    assert main(["upgrade", str(folder)]) == 1
    assert "left as it was: No space" in capsys.readouterr().err and files(folder) == before


def test_an_upgrade_does_not_undo_a_save_that_overtook_it(folder, monkeypatch):
    written_again = upgrading._written_again

    def after_a_save(module):
        dy2st.save(jnp.negative, folder, [InputSpec([])], PLATFORM)
        return written_again(module)

    monkeypatch.setattr(upgrading, "_written_again", after_a_save)
    assert main(["upgrade", str(folder)]) == 1
    assert dy2st.load(folder)(2.0) == -2
