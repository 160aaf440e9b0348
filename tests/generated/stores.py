"""Every kind of loop, storing every kind of value in every kind of place.

python -m tests.generated.stores --programs 500
"""

import sys
import warnings
from random import Random

import jax
import jax.numpy as jnp
import numpy as np

import dy2st
from tests.generated.harness import load, source_file, sweep
from tests.modes import kind_of

_LOOPS = [
    "for i, x in enumerate(xs):",
    "for i in range(len(xs)):\n    x = xs[i]\n    if x > 7: break",
    "for i, x in enumerate(xs):\n    if x < -8: continue\n    if x > 15: raise ValueError(i)",
    "i = -1\nwhile xs[i + 1] < 5 and i < 17:\n    i += 1\n    x = xs[i]",
    "for i in range(16):\n  for x in xs[:2] + i:",
    "for _ in range(2):\n  for i, x in enumerate(xs):",
    "for i, x in enumerate(xs[:3] + 9):",
]
_TESTS = [
    "{0}",
    "if x > 0: {0}",
    "if i % 3: {0}",
    "if i > 12: {0}",
    "if x > 0: {0}\nelse: {1}",
    "{1}\nif x > 0: {0}",
    "{0}\nif x > 6: return items, v\n{1}",
    "try:\n    assert x < 3\n    {0}\nexcept AssertionError: {1}",
    "try:\n    if x > 2: continue\n    {0}\nfinally: {1}",
]
_STORES = [
    "v = {}",
    "items.append({})",
    "items.insert(0, {})",
    "items += [{}, i]",
    "items.append([x, {}])",
    "given.append({})",
    "slots[i] = {}",
    "table['last'] = {}",
    "table[i] = {}",
    "table.setdefault('all', []).append({})",
    "box.last = {}",
    "recent.append({})",
    "v = (v[-1], {})",
    "items.append({}); items[-1:] = items[-1:] * 2",
    "items.append({}); v = items.pop(0) if len(items) > 2 else v",
    "items.append({}); v = items[-2:]",
    "items = [{}] + items[:2]",
    "items.extend({} for _ in range(2))",
    "items.append({}); table[len(items) % 2] = items[-1]",
    "slots[i], v = {}, slots[i - 1]",
    "table.pop('last', 0); table.update(last={})",
    "v = Box({}); items.append(v); v.last = [v.last, i]",
    "v = [{}]; items.append(v); given.append(v); v.append(x)",
    "given[0], box.last = box.last, {}",
    "keep({})",
    "items.append(next(each({})))",
    "recent.appendleft({}); v = recent[-1]",
]
_VALUES = """x; i; None; 'text'; f'{x:.1f}'; f'{i}'; f'{i}: {x}'; '{} {}'.format(x, i); (x, 'a');
    (i, None); {'x': x}; {i: x}; {i}; []; [[], x]; Box(x); Box(f'{x}'); Point(x, i); ValueError(x);
    xs[:2] * x; np.full(2, i); x > 3; slice(i, None); range(i); b'a' * (i % 2); i / 4; float(x);
    lambda: 1; x if x > 3 else None; str(x) if x > 3 else x; int(x)"""
_HEAD = """import collections, copy, jax, numpy as np
Point = collections.namedtuple('Point', 'x i')
class Box:
    def __init__(self, last): self.last = last
def each(*values): yield from values
def f(xs, given, box):
    v, items, slots, table, recent = (0,), [], [None] * 20, {}, collections.deque(maxlen=3)
    def keep(value):
        nonlocal v
        v = value
"""
_ENDS = [
    *["v, items, slots, table, recent"] * 6,
    "len(items), len(table), len(recent), items[-1:], v",
    "[isinstance(item, str | None) for item in items], items[::-2], [*table], bool(items)",
    "copy.deepcopy([v, items, table]), slots.copy(), dict(table), list(recent)",
    "[*zip(items, slots)], [*enumerate(recent)], [*reversed(table.items())]",
    "items.count(None), None in slots, slots.count('text'), v is None, 'last' in table",
    "items == [], items + slots[:2], (*recent, v), {**table, 'v': v}, items * 2",
    "[item for item in [*items, *slots, v] if item is not None]",
    "', '.join(item for item in [v, *items, *slots] if isinstance(item, str))",
    "items.pop() if items else slots.pop(), table.popitem() if table else given.pop()",
    "items[0], items[-1], table.get(3), table.get('last', 1), slots[17]",
    "sorted(items), sorted(table), max(recent, default=0)",
    "jax.tree.leaves([v, items, slots]), jax.tree.map(lambda leaf: [leaf], table)",
]


def source_of(seed: int) -> str:
    draw = Random(seed)
    values = draw.sample([value.strip() for value in _VALUES.split(";")], 2)
    places = draw.choices(_STORES, k=2) if draw.random() < 0.4 else [draw.choice(_STORES)] * 2
    stores = map(str.format, places, (f"({value})" for value in values))
    body = draw.choice(_TESTS).format(*stores).replace("\n", "\n    ")
    lines = f"{draw.choice(_LOOPS)}\n    {body}\nreturn {draw.choice(_ENDS)}"
    return _HEAD + "".join(f"    {line}\n" for line in lines.splitlines())


def _described(value):
    """Numbers go by their values, as paths that meet may promote them."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return np.asarray(value, float).tolist()
    if isinstance(value, int | float):
        return float(kind_of(value)(value))
    if isinstance(value, dict):
        return "dict", [*map(_described, value.items())]
    if isinstance(value, str | bytes | range | slice | set | None):
        return value
    if callable(value):
        return value()
    parts = vars(value) if type(value).__name__ == "Box" else getattr(value, "args", value)
    return type(value).__name__, _described(parts) if type(parts) is dict else [
        *map(_described, parts)
    ]


def _observed(module, function, xs):
    given, box = [1], module.Box(None)
    try:
        result = function(xs, given, box)
    except (ValueError, TypeError, LookupError) as error:
        result = type(error).__name__
    return _described([result, given, box])


def difference(seed: int) -> str:
    """Empty if there is none."""
    source, xp = source_of(seed), jnp if seed % 2 else np
    with source_file(source) as path, warnings.catch_warnings(action="ignore"):
        module = load(path)
        static = dy2st.to_static(module.f)
        for shift in (10, 30, 1):
            xs = xp.arange(20.0) - shift
            want, got = (_observed(module, function, xs) for function in (module.f, static))
            if want != got:
                return f"# Seed {seed}, shift {shift}\n{source[len(_HEAD) :]}{want}\n{got}\n"
    return ""


if __name__ == "__main__":
    sys.exit(sweep(difference, __doc__))
