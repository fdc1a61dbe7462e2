"""Draws the results that throughput.py wrote with --output: each engine's best time per shape and workload."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

WORKLOADS = list(json.loads((Path(__file__).parent / "workloads.json").read_text()))
COLOURS = {"rollout": "#1f6feb", "vllm": "#a8b1bb"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    best = {
        (result["shape"], result["engine"], result["workload"]): result["seconds"]
        for result in sorted(results, key=lambda result: -result["seconds"])
    }
    names = [name for name in WORKLOADS if any(name == workload for _, _, workload in best)]
    shapes = sorted({shape for shape, _, _ in best})

    figure = Figure(figsize=(4.5 * len(shapes), 3), layout="tight")
    for shape, axes in zip(shapes, figure.subplots(1, len(shapes), squeeze=False)[0], strict=True):
        for shift, (engine, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            rows = {row + shift: best.get((shape, engine, name)) for row, name in enumerate(names)}
            timed = {row: seconds for row, seconds in rows.items() if seconds}
            bars = axes.barh(list(timed), list(timed.values()), height=0.38, color=colour, label=engine)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=shape, xlabel="seconds, lower is better")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(args.image, dpi=120)


if __name__ == "__main__":
    main()
