import sys

import numpy as np
import optax
import pytest

import dy2st
from tests.training.tiny import INPUTS, LOSS, Linear, X, Y, assert_same_state, prepared

Spec = dy2st.InputSpec


@pytest.mark.parametrize(
    "arguments, error, text",
    [
        ((Linear(), [Spec([None, 4])]), ValueError, r"inputs\[0\] needs a name"),
        ((Linear(), INPUTS * 2), ValueError, "both named 'x'"),
        ((Linear(), [[None, 4]]), TypeError, "list of InputSpec"),
        ((Linear,), TypeError, "not the class Linear"),
        ((object(),), TypeError, "__call__ or forward"),
    ],
)
def test_model_refuses(arguments, error, text):
    with pytest.raises(error, match=text):
        dy2st.Model(*arguments)


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"optimizer": optax.adam}, TypeError, "Optax transformation"),
        ({"loss": "mse"}, TypeError, "loss must be a function"),
        ({"loss": None}, ValueError, "needs a loss"),
        ({"metrics": [dy2st.Accuracy]}, TypeError, "Metric instance"),
        ({"metrics": [dy2st.Metric()]}, TypeError, "must define totals"),
        ({"metrics": [dy2st.Accuracy(), dy2st.Accuracy(2)]}, ValueError, "'acc' is taken"),
        ({"precision": "float8"}, ValueError, "mixed_bfloat16"),
        ({"mesh": 8}, TypeError, "Mesh"),
        ({"input_partition_dims": [1, 997]}, ValueError, "multiple of 997 devices"),
        ({"input_partition_dims": [1, 1, 1]}, ValueError, "has 3 axes"),
        ({"input_partition_dims": [1, 0]}, ValueError, "at least 1"),
    ],
)
def test_prepare_refuses(options, error, text):
    with pytest.raises(error, match=text):
        dy2st.Model(Linear(), INPUTS).prepare(**{"optimizer": optax.sgd(1), "loss": LOSS} | options)


def test_a_network_without_weights_is_refused():
    with pytest.raises(ValueError, match="no weights"):
        prepared(lambda x: x)


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_batch", "eval_batch"])
def test_prepare_comes_first(method):
    with pytest.raises(RuntimeError, match=rf"call prepare\(\).*before {method}"):
        getattr(dy2st.Model(Linear()), method)(*([X, Y] if "batch" in method else [(X, Y)]))


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"train_data": (X[:, :3], Y)}, ValueError, r"input 'x' has shape \[20, 3\].*\[None, 4\]"),
        ({"train_data": (X, Y + 0.5)}, ValueError, "label 'y' has dtype float64.*int32"),
        ({"train_data": (X, Y.astype(int) + 2**40)}, ValueError, "do not fit in int32"),
        ({"train_data": (X, Y.astype(str))}, TypeError, "must be numbers"),
        ({"train_data": (X, Y[:19])}, ValueError, "same length.*'x' has 20.*'y' has 19"),
        ({"train_data": [(X, Y[:19])]}, ValueError, "same length"),
        ({"train_data": [(X, Y), (X[:, :3], Y)]}, ValueError, "does not fit"),
        ({"train_data": [(X[0], 0)] * 8 + [(X[0], 0.5)], "shuffle": False}, ValueError, "dtype"),
        ({"eval_data": [(X, Y), (X, Y[:19])]}, ValueError, "same length"),
        ({"train_data": (X,)}, ValueError, r"1 label\(s\), but the data has 0"),
        ({"train_data": {"x": X}}, ValueError, "lacks 'y'"),
        ({"train_data": [(X[0], 0), (X[0, :3], 0)]}, ValueError, "cannot be in one batch"),
        ({"train_data": (X[:0], Y[:0])}, ValueError, "empty"),
        ({"train_data": []}, ValueError, "empty"),
        ({"train_data": iter([])}, ValueError, "empty"),
        ({"train_data": "mnist"}, TypeError, "tuple of arrays"),
        ({"train_data": iter([(X, Y)]), "epochs": 2}, ValueError, "used up after one epoch"),
        ({"eval_data": (X[:, :3], Y)}, ValueError, "does not fit"),
        ({"eval_data": iter([(X[:, :3], Y)])}, ValueError, "does not fit"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"epochs": 1.5}, TypeError, "epochs must be an integer"),
        ({"steps_per_loop": 0}, ValueError, "steps_per_loop"),
        ({"callbacks": [print]}, TypeError, "dy2st.Callback"),
        ({"save_dir": __file__}, OSError, "test_bad_input"),
        ({"verbose": 3}, ValueError, "verbose"),
    ],
)
def test_fit_refuses_before_any_weight_changes(options, error, text):
    model = prepared()
    before = model.state_dict()
    with pytest.raises(error, match=text):
        model.fit(**{"train_data": (X, Y), "batch_size": 8, "verbose": 0} | options)
    assert_same_state(model, before)


def test_a_list_that_may_hold_samples_or_batches_is_not_guessed_at():
    with pytest.raises(ValueError, match="look like batches of 4.*input specs"):
        prepared(specs=False).evaluate(list(zip(X, X, strict=True)), batch_size=8)


def test_an_error_in_the_loss_is_the_users_own_and_changes_nothing(mode):
    model = prepared(loss=lambda outputs, labels: (outputs, labels))
    before = model.state_dict()
    with pytest.raises(TypeError, match="loss must return one array"):
        model.train_batch(X[:8], Y[:8])
    assert_same_state(model, before)


def test_forgotten_labels_are_named():
    with pytest.raises((TypeError, ValueError, AttributeError), match="data has no labels"):
        prepared(specs=False).fit(X, batch_size=8, verbose=0)


def test_set_state_dict_refuses_as_a_whole():
    model = prepared()
    with pytest.raises(ValueError, match=r"'b' has shape \(3,\), not \(2,\)"):
        model.set_state_dict({"w": np.zeros((4, 3)), "b": np.zeros(2)})
    assert_same_state(model, prepared())


def test_the_sampler_refuses_a_rank_that_does_not_exist():
    with pytest.raises(ValueError, match="rank 2 does not exist among 2"):
        dy2st.DistributedBatchSampler(range(9), 2, num_replicas=2, rank=2)


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("dy2st.training")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(ImportError, match="needs optax: pip install optax"):
        import dy2st.training  # noqa: F401
