"""NumPy code with no loop, on large inputs or long sines, against the undecorated function."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from benchmarks.slices import against_undecorated
from benchmarks.timing import Row


def logistic_gradient(features, labels, weights):
    return features.T @ (1 / (1 + np.exp(-features @ weights)) - labels)


def nearest_centre(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


def mean_square_error(forecast, observed):
    return np.mean((forecast - observed) ** 2)


def column_sums(table):
    return table.sum(0)


def bearings(latitudes, longitudes):
    east = np.diff(longitudes)
    here, there = latitudes[:-1], latitudes[1:]
    north = np.cos(here) * np.sin(there) - np.sin(here) * np.cos(there) * np.cos(east)
    return np.arctan2(np.sin(east) * np.cos(there), north)


def entropy(shares):
    return -(shares * np.log(shares)).sum()


def rows() -> Iterator[Row]:
    """With no target, as the default options would run NumPy where it is faster."""
    return (dataclasses.replace(row, limit=None) for row in _measured())


def _measured() -> Iterator[Row]:
    random = np.random.default_rng(0).random
    table = random((40_000, 100))
    yield against_undecorated(logistic_gradient, table, random(40_000), random(100))
    yield against_undecorated(nearest_centre, random((40_000, 32)), random((10, 32)))
    yield against_undecorated(mean_square_error, table, random(table.shape))
    yield against_undecorated(column_sums, table)
    yield against_undecorated(bearings, random(20_000), random(20_000))
    yield against_undecorated(entropy, random(20_000))
