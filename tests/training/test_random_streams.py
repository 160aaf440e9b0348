"""A run that resumes draws the numbers that an unbroken one would."""

import functools
import random

import numpy as np
import pytest

import dy2st
from tests.training.tiny import Linear, X, Y, assert_same_state, prepared

shared = np.random.default_rng()


@pytest.fixture(autouse=True)
def eager():
    with dy2st.enable_to_static_guard(False):
        yield


def seed_all(seed):
    np.random.seed(seed)
    random.seed(seed)
    shared.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def jitter(generator, x):
    return x + generator.gauss(0, 1) + shared.normal()


class Augmented:
    def __init__(self, seed):
        self.normal = np.random.RandomState(seed).normal
        self.steps = [functools.partial(jitter, random.Random(seed))]
        self.generator = np.random.Generator(np.random.Philox(seed))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        noise = np.random.normal() + random.random() + self.normal() + self.generator.random()
        return self.steps[0](X[index] + noise), Y[index]


class Loader:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        for rows in self.generator.permutation(12).reshape(-1, 2):
            yield X[rows] + np.random.normal(), Y[rows]


class Dropping(Linear):
    def __init__(self, seed):
        super().__init__()
        self.generator = np.random.default_rng(seed)

    def forward(self, x):
        return super().forward(x * self.generator.random(4) + random.random())


class Drawing(dy2st.Callback):
    def on_epoch_begin(self, epoch):
        np.random.normal(random.random())


def run(kind, seed, **options):
    seed_all(seed)
    data = (X[:12], Y[:12]) if kind is Dropping else kind(seed)
    model = prepared(kind(seed) if kind is Dropping else None)
    options["callbacks"] = [Drawing(), *options.get("callbacks", ())]
    held_out = data if kind is Dropping else Augmented(seed)
    model.fit(data, held_out, batch_size=2, epochs=2, verbose=0, **options)
    return model


@pytest.mark.parametrize("kind", [Augmented, Loader, Dropping])
def test_from_within_an_epoch_and_from_its_end(tmp_path, kind):
    unbroken = run(kind, 0, callbacks=[dy2st.ModelCheckpoint(tmp_path / "run", every_steps=4)])
    after = np.random.random(), random.random()
    for number in (1, 2, 3):  # After step 4, the first epoch, and step 8.
        folder = tmp_path / "run" / f"checkpoint-{number:06}"
        resumed = run(kind, number, save_dir=folder, resume=True)
        assert_same_state(resumed, unbroken)
        assert resumed.history == unbroken.history
        assert (np.random.random(), random.random()) == after


@pytest.mark.parametrize("step", [1, 9])
def test_after_an_interruption_in_the_same_process(step):
    class Interrupted(Linear):
        calls = [0]

        def forward(self, x):
            self.calls[0] += 1
            if self.calls[0] == step:
                raise KeyboardInterrupt
            return super().forward(x)

    options = {"batch_size": 2, "epochs": 2, "verbose": 0}
    unbroken, broken, data = prepared(), prepared(Interrupted()), Augmented(0)
    seed_all(0)
    unbroken.fit(Augmented(0), **options)
    seed_all(0)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(data, **options)
    seed_all(0)
    data.__getitem__(0)
    broken.fit(data, resume=True, **options)
    assert_same_state(broken, unbroken)


def test_a_stream_that_the_run_does_not_use_is_left_alone():
    model = prepared()
    model.fit((X, Y), batch_size=20, verbose=0)
    first = np.random.random()
    model.fit((X, Y), batch_size=20, epochs=2, resume=True, verbose=0)
    assert np.random.random() != first


def test_a_stream_that_is_gone_is_named():
    model = prepared()
    model.fit(Loader(0), verbose=0)
    with pytest.warns(UserWarning, match="random stream train_data.generator, which is not there"):
        model.fit([(X, Y)], epochs=2, resume=True, verbose=0)
