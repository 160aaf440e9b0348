"""The sweep. At length: `python -m tests.numpy_sweep.run --rounds 100`.

A round draws, for each family, the operands' types and one program of all its cases, and calls that
program on each kind of data. Results, their types and strides, and errors must be NumPy's.
"""

import argparse
import importlib.util
import re
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np

import dy2st
from tests.numpy_sweep.cases import CHOICES, FAMILIES
from tests.numpy_sweep.operands import NAMES, World, pick

_HEAD = f"""import numpy as np
import scipy.linalg
import scipy.spatial.distance
import scipy.special


def program({", ".join(NAMES)}):
    s, k, f, i = s[()], int(k), float(f), int(i)
    results = []
"""
_CASE = """    try:
        {statements}results.append({value})
    except Exception as error:
        results.append(error)
"""


def spelled_out(case, rng):
    while "{" in case:
        case = re.sub(r"\{(\w+)\}", lambda match: f"({pick(rng, CHOICES[match[1]])})", case)
    return case


def program_of(cases, folder):
    source = _HEAD
    for case in cases:
        *statements, value = case.split("; ")
        source += _CASE.format(statements="".join(f"{s}; " for s in statements), value=value)
    path = Path(folder) / f"sweep_{zlib.crc32(source.encode())}.py"
    path.write_text(source + "    return results\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.program


def difference(want, got, family, epsilon, largest=30):
    """What is wrong with `got`, or None.

    `epsilon` is that of the least precise operand, and `largest` the size of the largest.
    """
    if isinstance(want, Exception) or isinstance(got, Exception):
        return None if (type(want), str(want)) == (type(got), str(got)) else "the error"
    if isinstance(want, list | tuple):
        if type(want) is not type(got) or len(want) != len(got):
            return "the container"
        found = [
            difference(*pair, family, epsilon, largest) for pair in zip(want, got, strict=True)
        ]
        return next(filter(None, found), None)
    if not isinstance(got, type(want)) or np.shape(want) != np.shape(got):
        return "the type or shape"
    want, got = np.asarray(want), np.asarray(got)
    if want.dtype != got.dtype:
        return "the dtype"
    if want.copy("K").flags.c_contiguous != got.copy("K").flags.c_contiguous:
        return "the memory order"
    if want.dtype.kind not in "fc":
        return None if np.array_equal(want, got) else "the values"
    limits = np.finfo(want.dtype)
    tolerance = family.ulps * float(max(limits.eps, epsilon * family.cancels))
    tolerance = min(tolerance, 0.02)
    size = (
        np.abs(want[np.isfinite(want)].astype(complex)).max(initial=largest)
        if family.cancels
        else 0
    )
    room = tolerance * float(size) + float(limits.tiny)
    is_close = np.isclose(got.astype(complex), want.astype(complex), tolerance, room, True)
    return None if is_close.all() else "the values"


def compiled(program):
    return dy2st.to_static(program, full_graph=True)


def run_round(name, seed, folder, only=""):
    """Yield a line for each mismatch."""
    family = FAMILIES[name]
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    world = World.draw(rng, family.kinds, family.may_be_empty)
    cases = [case for case in (spelled_out(c, rng) for c in family.cases) if only in case]
    program = program_of(cases, folder)
    static = compiled(program)
    floats = [d for d in map(np.dtype, (world.dtype, world.other)) if d.kind in "fc"]
    epsilon = max((np.finfo(dtype).eps for dtype in floats), default=0)
    for mode in family.modes * 2:
        operands = world.operands(rng, mode)
        largest = max(abs(v[np.isfinite(v)].astype(complex)).max(initial=30) for v in operands)
        with warnings.catch_warnings(action="ignore"):
            pairs = zip(cases, program(*operands), static(*operands), strict=True)
            found = [(*pair, difference(*pair[1:], family, epsilon, largest)) for pair in pairs]
        for case, want, got, what in found:
            if what:
                used = set(re.findall(r"\w+", case))
                given = {n: v.tolist() for n, v in zip(NAMES, operands, strict=True) if n in used}
                yield f"{name} {seed}: {case}: {what}\n  {world}\n  {given}\n  {want!r}\n  {got!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="that of the first round")
    parser.add_argument("-k", default="", help="only the cases that hold this text")
    options = parser.parse_args()
    mismatches = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seed, options.seed + options.rounds):
            for name in options.families:
                for line in run_round(name, seed, folder, options.k):
                    mismatches += 1
                    print(line, flush=True)
    print(f"{mismatches} mismatches in {options.rounds} rounds")
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
