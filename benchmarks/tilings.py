"""Times matmul tilings for one weight shape against cuBLAS, and checks that all of them give the same bits."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from rollout.kernels.backend import Chip, chip, compile_ahead
from rollout.kernels.fp8 import Operand, Quantised, quantise_weight
from rollout.kernels.linear import Tiling, choose_tiling, in_format_of, tiled_linear


def candidates(rows: int, element_size: int, gpu: Chip) -> list[Tiling]:
    """In FP8 one side of a tile must be at least 64, or it compiles to an instruction that gives other bits."""
    found = []
    for height, width, depth in itertools.product((16, 32, 64, 128), (16, 32, 64, 128, 256), (64, 128, 256)):
        most = min(gpu.shared_memory // (element_size * (height + width) * depth), 9)
        if element_size == 1 and max(height, width) < 64:
            continue
        if min(rows, 512) / 8 <= height <= max(rows, 16) and most >= 3:
            warps = 8 if height * width > 128 * 128 else 4
            found += [Tiling(height, width, depth, warps, stages, gpu.hopper) for stages in {3, most}]
            if gpu.hopper and height * width >= 128 * 128:
                found.append(Tiling(height, width, depth, warps, most - 1, persistent=True))
    return found


def with_cublas(x: Operand, weight: Operand) -> torch.Tensor:
    """In FP8, torch may pick a CUTLASS kernel instead."""
    if isinstance(weight, Quantised):
        scales = x.scales, weight.scales.view(1, -1)
        return torch._scaled_mm(x.codes, weight.codes.T, *scales, out_dtype=x.dtype, use_fast_accum=True)
    return torch.nn.functional.linear(x, weight)


def microseconds(matmul: Callable, x: Operand, weights: list[Operand]) -> float:
    return 1e3 * do_bench_cudagraph(lambda: [matmul(x, weight) for weight in weights], rep=2) / len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("columns", type=int)
    parser.add_argument("depth", type=int)
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 32, 64, 128, 256, 512, 8192])
    parser.add_argument("--fp8", action="store_true", help="both operands are quantised before the clock starts")
    args = parser.parse_args()
    size = 1 if args.fp8 else 2
    # Enough copies that none is still in L2 when it is used again.
    copies = max(2**27 // (size * args.columns * args.depth), 2)
    drawn = torch.randn(copies, args.columns, args.depth, device="cuda", dtype=torch.bfloat16)
    weights = [quantise_weight(weight) if args.fp8 else weight for weight in drawn]
    gpu, cases = chip(drawn.device), []
    for rows in args.rows:
        chosen = choose_tiling(rows, args.columns, size, gpu)
        x = in_format_of(weights[0], drawn.new_empty(rows, args.depth).normal_())
        cases.append((x, chosen, {chosen, *candidates(rows, size, gpu)}))
    compile_ahead(lambda: [tiled_linear(tiling, x, weights[0]) for x, _, tilings in cases for tiling in tilings])

    for x, chosen, tilings in cases:
        rows, times = len(x), {}
        for tiling in tilings:
            try:
                assert torch.equal(tiled_linear(tiling, x, weights[0]), tiled_linear(chosen, x, weights[0])), tiling
            except OutOfResources:
                continue
            times[tiling] = microseconds(partial(tiled_linear, tiling), x, weights)
        best, cublas = min(times, key=times.get), microseconds(with_cublas, x, weights)
        print(f"{rows} rows: cuBLAS {cublas:.1f} us, chosen {times[chosen]:.1f} us, best {times[best]:.1f} us: {best}")


if __name__ == "__main__":
    main()
