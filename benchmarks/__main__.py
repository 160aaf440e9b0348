"""Prints the whole table, on whatever device JAX has. Exits with 1 if a target is missed."""

import argparse
import dataclasses
import importlib
import itertools
import json
import os
import platform
import sys
from pathlib import Path

import jax

from benchmarks import peers, programs

DEFAULT_PARTS = [
    "programs",
    "published",
    "calls",
    "scaling",
    "partial_graphs",
    "reporting",
    "saved_model",
    "training",
    "shapes",
    "tables",
    "slices",
    "searches",
    "long_arrays",
    "lost_races",
    "interrupts",
    "unnoticed",
]
PARTS = [*DEFAULT_PARTS, "npbench", "generation"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = "by default, all but generation, which downloads distilgpt2"
    parser.add_argument("--parts", nargs="+", choices=PARTS, help=parts)
    checkout = "a checkout of spcl/npbench, which that part needs"
    parser.add_argument("--npbench", type=Path, metavar="FOLDER", help=checkout)
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    for peer in peers.PEERS:
        parser.add_argument(f"--{peer}", metavar="PYTHON", help=f"an interpreter that has {peer}")
    options = parser.parse_args()
    options.parts = options.parts or DEFAULT_PARTS + ["npbench"] * bool(options.npbench)
    has_kernels = options.npbench and (options.npbench / "bench_info").is_dir()
    if "npbench" in options.parts and not has_kernels:
        parser.error("--npbench must name a checkout of spcl/npbench")
    return options


def measure_programs() -> dict[str, dict[str, float]]:
    print("| Workload | Eager, ms | By hand, ms | dy2st, ms | Ratio | First call, ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    results = {}
    for name in programs.NAMES:
        t = results[name] = programs.measure(name)
        times = f"{t['eager'] * 1e3:.1f} | {t['by_hand'] * 1e3:.3f} | {t['dy2st'] * 1e3:.3f}"
        ratios = f"{t['dy2st'] / t['by_hand']:.2f} | {t['dy2st_first'] / t['by_hand_first']:.2f}"
        print(f"| {name} | {times} | {ratios} |", flush=True)
    print()
    return results


def main() -> int:
    options = parse_arguments()
    machine = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )
    print(machine, "\n")
    parts, rows = options.parts, []
    results = measure_programs() if "programs" in parts else {}
    print("| Measure | Baseline | Measured | Target | Detail |\n|---|---|--:|--:|---|")
    for part in parts:
        module = importlib.import_module(f"benchmarks.{part}")
        given = {"programs": [results], "npbench": [options.npbench]}.get(part, [])
        for row in module.rows(*given):
            rows.append(row)
            value = f"{row.value:.3g}" if row.holds else f"**{row.value:.3g}**"
            cells = row.measure, row.baseline, value, f"{row.limit:.3g}" if row.limit else ""
            print(f"| {' | '.join(cells)} | {row.detail} |", flush=True)

    others = []
    installed = [peer for peer in peers.PEERS if results and getattr(options, peer)]
    if installed:
        print("\n| Peer | Workload | Warm, against dy2st | First call, s | Form |")
        print("|---|---|--:|--:|---|")
    for peer, name in itertools.product(installed, peers.WORKLOADS):
        found = peers.measure(peer, getattr(options, peer), name)
        others.append({"peer": peer, "workload": name, **found})
        figures = f"{found['status']} | {found['message']}"
        if found["status"] == "ok":
            ratio = found["warm_seconds"] / results[name]["dy2st"]
            figures = f"{ratio:.1f} | {found['first_seconds']:.1f}"
        print(f"| {peer} {found['version']} | {name} | {figures} | {found['note']} |", flush=True)

    options.json.parent.mkdir(parents=True, exist_ok=True)
    table = [dataclasses.asdict(row) for row in rows]
    report = {"machine": machine, "workloads": results, "table": table, "peers": others}
    options.json.write_text(json.dumps(report, indent=2))
    return 0 if all(row.holds for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
