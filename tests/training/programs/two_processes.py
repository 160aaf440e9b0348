"""One of two processes that train together on loopback."""

import sys
import warnings
from pathlib import Path

import jax
import pytest


def main(folder, port, rank):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import numpy as np

    import dy2st
    from tests.training.programs.volumes import DATA, OPTIONS, Segmenter, make, results

    warnings.simplefilter("error", dy2st.FallbackWarning)
    model = make(input_partition_dims=[1, 2, 1, 1, 1])
    start = model.state_dict()
    model.save(folder / "start")

    history = model.fit(DATA, save_dir=folder / "run", **OPTIONS)
    np.savez(folder / f"arrays {rank}", **results(model, history))

    # The last batch has 3 volumes, so the second rank's share is padded.
    for pad in (True, False):
        model.load(folder / "start")
        sampler = dy2st.DistributedBatchSampler(DATA, 2, shuffle=True, pad=pad)
        history = model.fit(sampler, **OPTIONS)
        np.savez(folder / f"sampler with pad={pad} {rank}", **results(model, history))

    own = [(DATA[0][rows], DATA[1][rows]) for rows in ([[0, 1], [4, 5, 6]], [[2, 3]])[rank]]
    np.save(folder / f"logits {rank}", model.predict(own, stack_outputs=True, verbose=0)[0])

    with pytest.raises(ValueError, match="processes differ in their data"):
        model.fit((DATA[0] + rank, DATA[1]), **OPTIONS)
    with pytest.raises(Exception, match="does not fit" if rank else "process 1 could not load"):
        model.fit(iter([(DATA[0][:, rank:], DATA[1])]), verbose=0)
    if rank:
        with pytest.warns(UserWarning, match="padded with repeated examples"):
            list(dy2st.DistributedBatchSampler(DATA, 2))

    network = Segmenter()
    network.kernel += rank
    dy2st.Model(network).prepare()
    np.testing.assert_array_equal(network.kernel, start["kernel"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
