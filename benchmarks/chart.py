"""Draws what throughput.py wrote with --output: each engine's best time per format, shape and workload."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

WORKLOADS = list(json.loads((Path(__file__).parent / "workloads.json").read_text()))
SERIES = {
    ("vllm", "bf16"): {"label": "vLLM, bf16", "color": "#c4cbd2"},
    ("rollout", "bf16"): {"label": "rollout, bf16", "color": "#6ea8fe"},
    ("vllm", "fp8"): {"label": "vLLM, FP8", "color": "#57606a"},
    ("rollout", "fp8"): {"label": "rollout, FP8", "color": "#0a45a5"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    best = {
        (result["shape"], (result["engine"], result["format"]), result["workload"]): result["seconds"]
        for result in sorted(results, key=lambda result: -result["seconds"])
    }
    names = [name for name in WORKLOADS if any(name == workload for _, _, workload in best)]
    shapes = sorted({shape for shape, _, _ in best})
    shown = [series for series in SERIES if any(series == each for _, each, _ in best)]
    step = 0.85 / len(shown)

    figure = Figure(figsize=(9, 3.8 * len(shapes)), layout="tight")
    for shape, axes in zip(shapes, figure.subplots(len(shapes), squeeze=False).flat, strict=True):
        for nth, series in enumerate(shown):
            shift = (nth - (len(shown) - 1) / 2) * step
            places = {place + shift: best.get((shape, series, name)) for place, name in enumerate(names)}
            timed = {place: seconds for place, seconds in places.items() if seconds}
            bars = axes.bar(list(timed), list(timed.values()), width=0.95 * step, **SERIES[series])
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_xticks(range(len(names)), names)
        axes.set(title=shape, ylabel="seconds, lower is better")
        axes.margins(x=0.02, y=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="best", ncols=2)
    figure.savefig(args.image, dpi=120)


if __name__ == "__main__":
    main()
