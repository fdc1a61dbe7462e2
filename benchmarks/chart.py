"""Draws what throughput.py wrote with --output: each engine's best time per format, shape and workload."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

WORKLOADS = list(json.loads((Path(__file__).parent / "workloads.json").read_text()))
COLOURS = {"rollout": "#1f6feb", "vllm": "#a8b1bb", "rollout, FP8": "#0a3069", "vllm, FP8": "#57606a"}


def series_of(result: dict) -> str:
    return result["engine"] + (", FP8" if result.get("format") == "fp8" else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    best = {
        (result["shape"], series_of(result), result["workload"]): result["seconds"]
        for result in sorted(results, key=lambda result: -result["seconds"])
    }
    names = [name for name in WORKLOADS if any(name == workload for _, _, workload in best)]
    shapes = sorted({shape for shape, _, _ in best})
    shown = [label for label in COLOURS if any(label == series for _, series, _ in best)]
    step = 0.8 / len(shown)

    figure = Figure(figsize=(4.5 * len(shapes), max(3, 0.3 * len(shown) * len(names))), layout="tight")
    for shape, axes in zip(shapes, figure.subplots(1, len(shapes), squeeze=False)[0], strict=True):
        for place, label in enumerate(shown):
            shift = (place + 0.5) * step - 0.4
            rows = {row + shift: best.get((shape, label, name)) for row, name in enumerate(names)}
            timed = {row: seconds for row, seconds in rows.items() if seconds}
            bars = axes.barh(list(timed), list(timed.values()), height=0.95 * step, color=COLOURS[label], label=label)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=shape, xlabel="seconds, lower is better")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="best")
    figure.savefig(args.image, dpi=120)


if __name__ == "__main__":
    main()
