"""NumPy loops over pairs, and loops that search or sort, against the undecorated function."""

from collections.abc import Iterator

import numpy as np

from benchmarks.slices import against_undecorated
from benchmarks.timing import Row


def distances(points):
    table = np.zeros((len(points), len(points)))
    for i in range(len(points)):
        for j in range(i + 1, len(points)):
            table[i, j] = table[j, i] = np.sqrt(((points[i] - points[j]) ** 2).sum())
    return table


def elimination(matrix):
    a, size = matrix.copy(), len(matrix)
    for k in range(size):
        for i in range(k + 1, size):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, size):
                a[i, j] -= factor * a[k, j]
    return a


def shortest_paths(weights):
    lengths, is_done = weights[0].copy(), np.zeros(len(weights), bool)
    for _ in range(len(weights)):
        nearest = np.argmin(np.where(is_done, np.inf, lengths))
        is_done[nearest] = True
        lengths = np.minimum(lengths, lengths[nearest] + weights[nearest])
    return lengths


def viterbi(transitions, emissions):
    scores, origins = emissions[0], []
    for emission in emissions[1:]:
        candidates = scores[:, None] + transitions
        origins.append(candidates.argmax(0))
        scores = candidates.max(0) + emission
    return np.stack(origins)


def running_median(signal):
    return np.array([np.median(signal[start : start + 101]) for start in range(len(signal) - 100)])


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0).random
    yield against_undecorated(distances, random((200, 3)))
    yield against_undecorated(elimination, random((80, 80)) + 80 * np.eye(80))
    yield against_undecorated(shortest_paths, random((300, 300)))
    yield against_undecorated(viterbi, random((64, 64)), random((300, 64)))
    yield against_undecorated(running_median, random(1000))
