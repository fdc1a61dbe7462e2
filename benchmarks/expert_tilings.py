"""Times the tilings of the experts' two matmuls for one shape, and checks that all of them give the same bits."""

import argparse
import itertools
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from rollout.kernels.attention_plan import AttentionMetadata
from rollout.kernels.backend import Chip, chip, compile_ahead
from rollout.kernels.experts import choose_tiling, tiled_grouped_linear
from rollout.kernels.fp8 import quantise_weight
from rollout.kernels.kv_layout import PAGE
from rollout.kernels.linear import Tiling, in_format_of
from rollout.kernels.router import Choice, new_counts, route

SHAPES = {
    16: [(32, 256), (64, 128), (64, 256), (128, 64), (128, 128)],
    32: [(64, 128), (128, 64), (128, 128)],
    64: [(64, 64), (64, 128), (128, 64), (256, 64)],
    128: [(128, 64), (256, 64)],
}


def candidates(pairs_per_expert: float, element_size: int, gpu: Chip) -> set[Tiling]:
    """In FP8 one side of a tile must be at least 64, or it compiles to an instruction that gives other bits."""
    return {
        Tiling(height, width, depth, 8 if height * width > 128 * 128 else 4, stages).fitted(element_size, gpu)
        for height, shapes in SHAPES.items()
        if min(pairs_per_expert, 256) / 4 <= height <= max(16 * pairs_per_expert, 16)
        for (width, depth), stages in itertools.product(shapes, (3, 4))
        if element_size > 1 or max(height, width) >= 64
    }


def random_choice(rows: int, count: int, chosen: int, skew: float) -> Choice:
    logits = torch.randn(rows, count, device="cuda") + skew * torch.randn(count, device="cuda")
    zeros = torch.zeros(rows, dtype=torch.int32, device="cuda")
    routes = torch.empty(PAGE, chosen, dtype=torch.int16, device="cuda")
    batch, counts = AttentionMetadata(zeros[None], zeros, zeros, zeros), new_counts(1, count, zeros.device)[0]
    return route(logits, renormalise=True, batch=batch, routes=routes, counts=counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("experts", "chosen", "hidden", "width"):
        parser.add_argument(name, type=int)
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 16, 64, 128, 256, 512, 2048, 8192])
    parser.add_argument("--skew", type=float, default=0.7, help="the spread of the experts' popularity, in logits")
    parser.add_argument("--fp8", action="store_true", help="both operands are quantised before the clock starts")
    args = parser.parse_args()
    normal, gpu, cases = partial(torch.randn, device="cuda", dtype=torch.bfloat16), chip(torch.device("cuda")), []
    up, down = normal(args.experts, 2 * args.width, args.hidden), normal(args.experts, args.hidden, args.width)
    size, up, down = (1, quantise_weight(up), quantise_weight(down)) if args.fp8 else (2, up, down)
    for rows in args.rows:
        choice, load = random_choice(rows, args.experts, args.chosen, args.skew), rows * args.chosen / args.experts
        used = choose_tiling(load, size, gpu)
        for x, weight in ((normal(rows, args.hidden), up), (normal(rows * args.chosen, args.width), down)):
            x = in_format_of(weight, x)
            matmul = partial(tiled_grouped_linear, x=x, weight=weight, choice=choice, gated=weight is up)
            cases.append((rows, matmul, used, {used, *candidates(load, size, gpu)}))
    compile_ahead(lambda: [matmul(tiling) for _, matmul, _, tilings in cases for tiling in tilings])

    for rows, matmul, used, tilings in cases:
        assert all(torch.equal(matmul(tiling), matmul(used)) for tiling in tilings)
        times = {tiling: 1e3 * do_bench_cudagraph(partial(matmul, tiling), rep=2) for tiling in tilings}
        weight, counts = matmul.keywords["weight"], matmul.keywords["choice"].counts
        rate = counts.count_nonzero() * (weight.codes if args.fp8 else weight)[0].nbytes / times[used] / 1e6
        best = ", ".join(f"{tiling[:5]} {times[tiling]:.1f}" for tiling in sorted(times, key=times.get)[:6])
        print(f"{rows} rows, {'up' if weight is up else 'down'}: {times[used]:.1f} us at {rate:.2f} TB/s; best {best}")


if __name__ == "__main__":
    main()
