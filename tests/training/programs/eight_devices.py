"""Trains on 8 virtual devices, and leaves the results in a folder."""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import dy2st
from dy2st.training.placement import OVERCOUNTS_GRADIENTS, Placement
from dy2st.training.schema import Batch
from examples import unet3d
from tests.training.programs.volumes import DATA, OPTIONS, VOLUMES, make, results


def shard_shapes(dims, inputs, labels):
    batch = Batch([*map(np.zeros, inputs)], [*map(np.zeros, labels)])
    placed = Placement(None, dims).put(batch, training=False)
    return [array.addressable_shards[0].data.shape for group in placed for array in group]


def main(folder):
    warnings.simplefilter("error", dy2st.FallbackWarning)
    assert shard_shapes([1, 2, 1], [(8, 6, 3)], [(8, 6), (8, 4)]) == [(2, 3, 3), (2, 3), (2, 4)]
    assert shard_shapes([[1, 4], [1, 2, 2], None], [(2, 8), (2, 2, 2), (2, 5)], []) == [
        (1, 2),
        (1, 1, 1),
        (1, 5),
    ]
    with pytest.raises(ValueError, match="multiple of 3 devices, but there are 8"):
        make(input_partition_dims=[1, 3, 1, 1, 1])
    with pytest.raises(ValueError, match="splits axis 1 of input 0 8 ways"):
        make(input_partition_dims=[1, 8, 1, 1, 1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        make(input_partition_dims=[1, 2, 2, 1, 1])
    assert any("too large" in str(w.message) for w in caught) == OVERCOUNTS_GRADIENTS

    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices()[4:])
    parallel = make(mesh=mesh)
    history = parallel.fit(DATA, steps_per_loop=2, **OPTIONS)
    np.savez(folder / "data parallel", **results(parallel, history))
    assert parallel.parameters()[0].sharding.device_set == set(mesh.devices.flat)

    spatial = make(input_partition_dims=[1, 2, 1, 1, 1])
    history = spatial.fit(DATA, save_dir=folder / "run", resume=True, **OPTIONS)
    np.savez(folder / "spatial, resumed from one device", **results(spatial, history))
    assert "2 programs" in spatial.explain()
    spatial.save(folder / "inference", training=False)
    np.save(folder / "logits", spatial.predict_batch(VOLUMES[:4])[0])

    with dy2st.enable_to_static_guard(False):
        eager = make(input_partition_dims=[1, 2, 1, 1, 1])
        np.save(folder / "eager loss", eager.train_batch(DATA[0][:4], DATA[1][:4]))
        np.save(folder / "eager kernel", eager.network.kernel)

    sizes = "--size 8 --depth 2 --filters 2 --volumes 8 --epochs 3 --partition 1 2 1 1 1".split()
    np.save(folder / "unet", unet3d.main([*sizes, f"--save-dir={folder / 'unet'}"])["loss"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
