"""Sorting, extremes and heaps by keys that depend on arrays."""

import functools
import heapq

import jax.numpy as jnp
import numpy as np
import pytest

from tests.modes import Box, check_agrees, check_compiles, compiles, each

SCORES = [0.1, 0.7, 0.2, 0.7, -0.0, 0.0], [3.0, 2.0, 1.0, 1.0, 2.0, 3.0]


@pytest.mark.parametrize("reverse", [False, True])
def test_sorting_is_stable(reverse):
    def f(scores):
        beams = [(float(score), -token, "abcabc"[token]) for token, score in enumerate(scores)]
        by_score = sorted(beams, key=lambda beam: beam[0], reverse=reverse)
        by_name = sorted(range(6), key=lambda i: (beams[i][2], scores[i]), reverse=reverse)
        beams.sort(reverse=reverse)
        return by_score, by_name, beams, sorted(scores), beams[0] < beams[1]

    check_compiles(lambda static: each(static(f), *SCORES))


@compiles
def test_beam_search(static):
    @static
    def search(table):
        beams = [([0], 0.0)]
        for _ in range(3):
            grown = [
                ([*tokens, token], score + float(table[tokens[-1], token]))
                for tokens, score in beams
                for token in range(3)
            ]
            beams = sorted(grown, key=lambda beam: -beam[1])[:2]
        return beams

    return [search(np.random.default_rng(seed).normal(size=(3, 3))) for seed in range(2)]


@compiles
def test_sorting_gives_the_callers_own_objects(static):
    agents = [Box(rank=rank) for rank in range(3)]
    f = static(lambda x: agents.sort(key=lambda agent: x[agent.rank]))
    first = agents[0]
    f(jnp.array([2.0, 0.0, 1.0]))
    return agents, agents[-1] is first


@compiles
def test_a_list_that_a_loop_grew(static):
    @static
    def f(n):
        seen = []
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            seen.append((n % 5, {"n": n}))
        best = max(seen, key=lambda pair: pair[0], default=None)
        return sorted(seen, key=lambda pair: pair[0])[:4], best, min([p[1]["n"] for p in seen])

    return each(f, 7, 1, 12)


def test_python_settles_a_nan_and_a_tie_between_objects():
    def scenario(static):
        plain, paired = (
            static(lambda x: sorted(x)),
            static(lambda x: sorted((v, {0: v}) for v in x)),
        )
        return each(plain, [2.0, np.nan, 1.0], [2.0, 3.0, 1.0]), each(paired, [2, 1], [1, 1])

    check_agrees(scenario)


@compiles
def test_a_heap_has_pythons_layout(static):
    @static
    def f(values, count):
        heap, taken = values[:5].tolist(), []
        heapq.heapify(heap)
        taken.append(heapq.heappushpop(heap, int(values[5])))
        for index in range(count):
            heapq.heappush(heap, int(values[index]) - 2)
            if index % 3 == 2:
                taken.append(heapq.heappop(heap))
        return heap, taken, heapq.nlargest(2, heap)

    rng = np.random.default_rng(0)
    return [f(jnp.array(rng.integers(9, size=20)), jnp.array(count)) for count in (20, 0, 11)]


@compiles
def test_a_star_with_dicts_and_a_set(static):
    @static
    def astar(grid, goal):
        start = (0, 0)
        frontier = [(0, start)]
        cost = {start: 0}
        came = {}
        closed = set()
        while frontier:
            _, node = heapq.heappop(frontier)
            if node == goal:
                return cost[node], came
            if node in closed:
                continue
            closed.add(node)
            for dr, dc in [(0, 1), (1, 0), (0, -1), (-1, 0)]:
                r, c = node[0] + dr, node[1] + dc
                if 0 <= r < 4 and 0 <= c < 4 and not grid[r, c]:
                    new = cost[node] + 1
                    if (r, c) not in cost or new < cost[r, c]:
                        cost[r, c] = new
                        came[r, c] = node
                        guess = abs(goal[0] - r) + abs(goal[1] - c)
                        heapq.heappush(frontier, (new + guess, (r, c)))
        return None, came

    g = np.zeros((4, 4), bool)
    g[1, :3] = True
    h = g.copy()
    h[1, 3] = True
    return astar(g, (3, 0)), astar(h, (3, 0))


@compiles
def test_a_comparison_function_on_constants(static):
    backwards = static(lambda: sorted([3, 1, 2], key=functools.cmp_to_key(lambda a, b: b - a)))
    return backwards()
