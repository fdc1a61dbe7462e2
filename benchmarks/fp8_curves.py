"""Draws what fp8_training.py printed: each arm's mean reward by step, in a band from its lowest seed to its highest."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

LABELS = {"bf16": "bf16, stock", "fp8": "FP8, stock", "fp8-aligned": "FP8, aligned"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = [json.loads(line) for line in args.results.read_text().splitlines()]

    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    for arm in dict.fromkeys(run["arm"] for run in runs):
        rewards = np.array([run["rewards"] for run in runs if run["arm"] == arm])
        steps = 1 + np.arange(rewards.shape[1])
        (line,) = axes.plot(steps, rewards.mean(0), label=LABELS[arm])
        axes.fill_between(steps, rewards.min(0), rewards.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="step", ylabel="mean reward")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(args.image, dpi=120)


if __name__ == "__main__":
    main()
