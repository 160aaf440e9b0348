import threading

import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.training.prefetch import prefetched
from tests.training.tiny import X, Y, assert_same_state, prepared

BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 20, 8)]


class Samples:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return X[index].astype(float), int(Y[index])


class Loader:
    """Like PyTorch's: it yields lists, may have a batch sampler, and may reuse its buffers."""

    def __init__(self, batch_sampler):
        self.batch_sampler = batch_sampler

    def __iter__(self):
        buffer = np.empty_like(X)
        for rows in self.batch_sampler:
            buffer[: len(rows)] = X[rows]
            yield [buffer[: len(rows)], Y[rows]]


class OnlyIterable:
    """Like a subclass of PyTorch's `IterableDataset`."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        raise NotImplementedError

    def __iter__(self):
        return iter(BATCHES)


FORMS = {
    "a list of arrays": lambda: [X, Y],
    "JAX arrays": lambda: (jnp.asarray(X), jnp.asarray(Y)),
    "64-bit arrays": lambda: (X.astype(float), Y.astype(int)),
    "nested lists": lambda: (X, Y.tolist()),
    "an indexable data set": Samples,
    "a list of samples": lambda: list(zip(X, Y, strict=True)),
    "a list of batches": lambda: BATCHES,
    "a tuple of batches": lambda: tuple(BATCHES),
    "a generator": lambda: (batch for batch in BATCHES),
    "a loader": lambda: Loader([range(8), range(8, 16), range(16, 20)]),
    "an iterable data set": OnlyIterable,
    "a sampler": lambda: dy2st.DistributedBatchSampler(Samples(), 8),
    "a dict of arrays": lambda: {"y": Y, "x": X},
    "dict batches": lambda: [{"y": y, "x": x, "note": "unused"} for x, y in BATCHES],
}


@pytest.fixture(scope="module")
def models():
    return {specs: prepared(specs=specs) for specs in (True, False)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("specs", [True, False])
def test_every_form_of_data_gives_the_same_results(models, form, specs):
    model, make = models[specs], FORMS[form]
    if "dict" in form and not specs:
        with pytest.raises(ValueError, match="dict with the keys.*specs"):
            model.evaluate(make(), 8, verbose=0)
        return
    assert model.evaluate(make(), 8, verbose=0) == model.evaluate((X, Y), 8, verbose=0)
    (batches,) = model.predict(make(), 8, verbose=0)
    assert [batch.shape for batch in batches] == [(8, 3), (8, 3), (4, 3)]


def test_training_on_a_stream_and_on_arrays_agree():
    by_arrays, by_stream = prepared(), prepared()
    with dy2st.enable_to_static_guard(False):
        want = by_arrays.fit((X, Y), (X, Y), 8, shuffle=False, verbose=0)
        assert by_stream.fit(iter(BATCHES), iter(BATCHES), verbose=0) == want
    assert_same_state(by_stream, by_arrays)


def test_shuffling_visits_all_in_an_order_set_by_seed_and_epoch():
    class Recording(Samples):
        def __getitem__(self, index):
            seen.append(index)
            return super().__getitem__(index)

    model, orders = prepared(), []
    for seed in (0, 0, 1):
        seen = []
        model.fit(Recording(), batch_size=10, epochs=2, seed=seed, verbose=0)
        orders.append((seen[-40:-20], seen[-20:]))
    assert orders[0] == orders[1] != orders[2]
    assert orders[0][0] != orders[0][1]
    assert all(sorted(epoch) == list(range(20)) for order in orders for epoch in order)


def test_prefetching_runs_ahead_keeps_errors_in_turn_and_stops():
    ahead = threading.Event()

    def items():
        yield 1
        yield 2
        ahead.set()
        raise OSError("the disk is gone")

    batches = prefetched(items())
    assert next(batches) == 1
    assert ahead.wait(60)
    assert next(batches) == 2
    with pytest.raises(OSError, match="disk"):
        next(batches)
    endless = prefetched(iter(int, 1))
    next(endless)
    (thread,) = (t for t in threading.enumerate() if t.name == "dy2st-prefetch")
    endless.close()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize("size", [1, 2, 12, 13, 17, 23])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_ranks_shares_make_up_one_devices_batches(size, shuffle):
    def sampler(batch_size, replicas, rank, **options):
        made = dy2st.DistributedBatchSampler(
            range(size), batch_size, replicas, rank, shuffle, **options
        )
        made.set_epoch(3)
        return made

    ranks = [sampler(4, 3, rank) for rank in range(3)]
    assert len({tuple(map(len, rank)) for rank in ranks}) == 1
    assert all(len(rank) == len(list(rank)) for rank in ranks)
    real = [[b[:n] for b, n in zip(rank, rank.real_counts(), strict=True)] for rank in ranks]
    assert [sum(parts, []) for parts in zip(*real, strict=True)] == list(sampler(12, 1, 0))
    for rank in range(3):
        assert list(sampler(4, 3, rank, pad=False)) == [batch for batch in real[rank] if batch]


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, Loader])
def test_padding_is_not_counted(models, wrap):
    sampler = dy2st.DistributedBatchSampler((X, Y), 8, num_replicas=3, rank=2)
    assert list(sampler) == [[14, 15, 16, 17, 18, 19, 0]]
    want = models[True].evaluate((X[14:], Y[14:]), 8, verbose=0)
    assert models[True].evaluate(wrap(sampler), verbose=0) == want
