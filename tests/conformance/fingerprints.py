"""What the conformance cases compile to, for holding a restructuring against.

    python -m tests.conformance.fingerprints before.json     # On the old commit: record.
    python -m tests.conformance.fingerprints before.json     # On the new one: list differences.

A fingerprint counts a program's guards, and the equations of its pruned graph by primitive.
"""

import collections
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

from jax.interpreters import partial_eval

import dy2st
from dy2st.function.programs import Program
from dy2st.ir.jaxprs import equations
from tests.conformance.test_conformance import scenarios
from tests.modes import observe


def fingerprint(program):
    jaxpr = program.graph.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    counts = collections.Counter(equation.primitive.name for equation in equations(pruned))
    return counts + collections.Counter(guards=sum(hasattr(s, "aspect") for s in program.steps))


def of_scenario(scenario):
    total, build = collections.Counter(), Program.__init__

    def counted(program, *args, **kwargs):
        build(program, *args, **kwargs)
        total.update(fingerprint(program), programs=1)

    with mock.patch.object(Program, "__init__", counted), warnings.catch_warnings(action="ignore"):
        observe(scenario, dy2st.to_static)
    return total


def main(path):
    cases = {case.id: case.values[0] for case in scenarios(("case_", "fallback_"))}
    if not path.exists():
        path.write_text(json.dumps({name: of_scenario(case) for name, case in cases.items()}))
        return
    for name, recorded in json.loads(path.read_text()).items():
        found = of_scenario(cases[name])
        found.subtract(recorded)
        if changes := {key: f"{count:+}" for key, count in found.items() if count}:
            print(name, changes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
