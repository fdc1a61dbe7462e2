"""Compiles every kernel for the GPU named on the command line, with no GPU present. Prints a line for each."""

import re
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollout.kernels import backend
from rollout.kernels.activation import gated, sigmoid_gated
from rollout.kernels.attention import attention
from rollout.kernels.attention_plan import AttentionOptions
from rollout.kernels.convolution_backward import convolve_backward
from rollout.kernels.delta_backward import Chunks, delta_rule_backward
from rollout.kernels.delta_blocks import Gates
from rollout.kernels.entropy import entropy
from rollout.kernels.experts import compile_experts, experts
from rollout.kernels.fp8 import FP8, quantise_both, quantise_weight
from rollout.kernels.kv_layout import PAGE, SCALE_DTYPE, LayerCache
from rollout.kernels.linear import batched_linear, linear
from rollout.kernels.logits_processing import new_processed_logits
from rollout.kernels.logprobs import logprobs
from rollout.kernels.low_rank import add_product
from rollout.kernels.ngrams import index_tokens, look_up, new_index
from rollout.kernels.norm import gated_norm, quantised_rms_norm, rms_norm
from rollout.kernels.ordered_sum import ordered_sum
from rollout.kernels.rope import HeadNorm, rope_and_cache
from rollout.kernels.router import new_counts, route
from rollout.kernels.sampling import sample
from rollout.kernels.slots import advance, new_sampler_output
from rollout.kernels.state_layout import StateSpec

from .delta_net import DeltaNet
from .helpers import decode_batch, ints, prefill_batch, slot_state

CHIPS = {
    80: backend.Chip(108, 166_912, hopper=False),
    89: backend.Chip(128, 101_376, hopper=False),
    90: backend.H100,
    100: backend.Chip(148, 232_448, hopper=True),
    103: backend.Chip(160, 232_448, hopper=True),
    120: backend.Chip(170, 101_376, hopper=True),
}
TENSOR_MEMORY_COLUMNS = 512
"""Where sm_100 and sm_103 keep the sums of their products. Triton checks it only when it loads a kernel."""


class AbsentGpu:
    """The little of a Triton driver that compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def pretend_to_have(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    backend.uses_pdl = lambda: CHIPS[capability].hopper
    backend.use_triton, backend.chip = lambda _: True, lambda _: CHIPS[capability]


def check_instead_of_launching(kernel, grid, *args, **meta):
    compiled = kernel.warmup(*args, grid=grid, **meta, **backend.launch_options())
    assert compiled.asm["cubin"]
    assert "tf32" not in compiled.asm["ptx"], f"{compiled.name} rounds fp32 operands"
    assert compiled.metadata.shared <= backend.chip(None).shared_memory, (compiled.name, meta)
    assert (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, (compiled.name, meta)
    if meta.get("FLIPPED") is not None and "f8E4M3" in compiled.asm["ttir"] and compiled.metadata.target.arch == 90:
        assert "f32.e4m3.e4m3" in compiled.asm["ptx"] and "mma.sync" not in compiled.asm["ptx"], (compiled.name, meta)
    if "QUERIES" in meta and backend.uses_pdl():  # with another width, an instruction takes other terms of a sum
        assert set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) <= {"2"}, (compiled.name, meta)
    print(compiled.name, compiled.metadata.shared)


def call_every_op(dtype, thorough):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    rms_norm(empty(4, 4096), empty(4096), 1e-6, empty(4, 4096))
    for rows in (1, 32, 64, 128, 256, 512, 4096):
        for columns in (1536, 4096, 24576):
            linear(empty(rows, 4096), empty(columns, 4096), gated=columns == 24576)
    table = ints([range(32)], "cpu")
    cache = LayerCache(*empty(2, 32, 8, PAGE, 128))
    decoding = decode_batch(table, [0] * 16, [5] * 16, 32, 4, 128)[0]
    decoding = decoding._replace(decode=decoding.decode._replace(wide=True))
    prefill = prefill_batch(table, [(0, 0, 1)], 4)
    for batch in (prefill, decoding, decoding._replace(work=prefill.work)):
        norm = HeadNorm(empty(128), empty(128), 1e-6)
        attention(
            rope_and_cache(empty(len(batch.slots), 48 * 128), torch.empty(16, 128), cache, batch, norm), cache, batch
        )
    attention(
        rope_and_cache(empty(16, 48 * 128), None, cache, decoding), cache, decoding, AttentionOptions(0.1, 100, 50.0)
    )
    unpaged, totals = LayerCache(*empty(2, 32, 8, 1, 128)), torch.empty(1, 32)  # as an aligned model calls them
    batch = prefill_batch(table, [(0, 0, 1)], 4)
    attention(
        rope_and_cache(empty(1, 48 * 128), torch.empty(16, 128), unpaged, batch), unpaged, batch, log_totals=totals
    )
    for dim in (256, 512) if thorough else (256,):  # as Qwen3.5 and Gemma 4 have them
        cache, norm = LayerCache(*empty(2, 32, 8, PAGE, dim)), HeadNorm(empty(dim), empty(dim), 1e-6, 1.0)
        for each in (batch, decoding):
            queries = rope_and_cache(empty(len(each.slots), 80 * dim), torch.empty(16, 64), cache, each, norm, True)
            sigmoid_gated(attention(queries, cache, each, sinks=empty(32)), queries)
    net = DeltaNet("cpu", dtype, StateSpec(16, 32, 128, 128, 4), sequences=1, length=4, states=1)
    gated_norm(net.prefill((0, 0, 3, -1, 0))[0].float(), empty(3, 4096), empty(128), 1e-6)
    net.decode((0, 3, 0, 0))
    gated(empty(4, 8960), empty(4, 8960))
    weights, routes = (empty(128, 1536, 2048), empty(128, 2048, 768)), torch.empty(16, 8, dtype=torch.int16)
    choice = route(empty(16, 128), renormalise=True, batch=decoding, routes=routes, counts=new_counts(1, 128, "cpu")[0])
    experts(empty(16, 2048), *weights, choice, decoding.positions)
    compile_experts(8192, 8, *weights)
    state, slots = slot_state(4, "cpu")
    draws = sample(empty(4, 151_936), state, slots, new_processed_logits(4, 151_936, "cpu"))
    advance(state, slots, draws, new_sampler_output(4, 4, device="cpu"), slots)
    logprobs(empty(4, 151_936), slots[:, None], state.temperature)
    ordered_sum(empty(8, 4096))
    call_the_trainers_ops(empty, thorough)
    call_the_speculative_ops(empty, thorough)
    if backend.chip(None) != CHIPS[80]:
        call_the_fp8_ops(empty, (prefill, decoding, decode_batch(table, [0] * 17, [5] * 17, 32, 4, 128)[0]), thorough)


def call_the_speculative_ops(empty, thorough):
    (state, slots), positions = slot_state(4, "cpu"), ints(range(16), "cpu")
    operands = (new_index(torch.empty(64, dtype=torch.int64), 4), state.tokens, slots, state.position)
    index_tokens(*operands)
    draws = sample(empty(16, 151_936), state, slots.repeat(4), new_processed_logits(16, 151_936, "cpu"), positions)
    advance(state, slots, draws, new_sampler_output(4, 16, device="cpu"), slots, look_up(*operands, 3, 151_936))
    for group, dim in ((4, 128), (6, 128), (16, 128), (8, 256), (8, 512)) if thorough else ((4, 128),):
        rows = partial(decode_batch, ints([range(32)], "cpu"), [0] * 8, [5] * 8, 2 * group, group, dim, live=[4] * 8)
        batch, unsplit = rows()[0], rows(unsplit=True)[0]
        queries, pages = empty(32, 2 * group, dim), empty(2, 32, 2, PAGE, dim)
        attention(queries, LayerCache(*pages), batch)
        attention(queries, LayerCache(*pages), unsplit)
        if backend.chip(None) != CHIPS[80]:
            attention(queries, LayerCache(*pages.to(FP8), *torch.empty(2, 32, 2, PAGE, dtype=SCALE_DTYPE)), unsplit)
    cache, norm = LayerCache(*empty(2, 32, 4, PAGE, 256)), HeadNorm(empty(256), empty(256), 1e-6, 1.0)
    rope_and_cache(empty(32, 8 * 256), torch.empty(16, 64), cache, batch, norm, True)  # an MTP head's, with no queries
    net = DeltaNet("cpu", empty().dtype, StateSpec(16, 32, 128, 128, 4), sequences=1, length=4, states=1)
    net.run(net.inputs[0], net.metadata(net.pages[None], [0] * 4, range(4))._replace(tokens=4), None)


def call_the_fp8_ops(empty, batches, thorough):
    """On sm_90, all of their matmuls must use one instruction, since another gives other bits."""
    x = quantised_rms_norm(empty(4096, 4096), empty(4096), 1e-6, empty(4096, 4096))[1]
    for columns in (1536, 4096, 24576) if thorough else (24576,):
        weight = quantise_weight(empty(columns, 4096))
        for rows in (1, 32, 64, 128, 256, 512, 4096) if thorough else (1, 512):
            linear(x[:rows], weight, gated=columns == 24576)
    linear(*quantise_both(empty(64, 1432), empty(4096, 1432)))
    batched_linear(*quantise_both(empty(4096, 512), empty(16384, 512)), None, empty(4, 1024, 4096))
    weights = quantise_weight(empty(128, 1536, 2048)), quantise_weight(empty(128, 2048, 768))
    compile_experts(8192 if thorough else 1, 8, *weights)
    for dim in (128, 64, 256) if thorough else (128,):
        scales = torch.empty(2, 32, 8, PAGE, dtype=SCALE_DTYPE)
        cache, norm = LayerCache(*empty(2, 32, 8, PAGE, dim).to(FP8), *scales), HeadNorm(empty(dim), empty(dim), 1e-6)
        for batch in batches:
            queries = rope_and_cache(empty(len(batch.slots), 48 * dim), torch.empty(16, dim), cache, batch, norm)
            attention(queries, cache, batch)


def call_the_trainers_ops(empty, thorough):
    add_product(empty(512, 4096), empty(512, 16), empty(16, 4096), 2.0)
    entropy(empty(4, 151_936), 0.7)
    linear(empty(300, 2048), empty(1, 2048))  # the gate of a shared expert
    batched_linear(empty(4096, 512), empty(16384, 512), None, empty(4, 1024, 4096))
    if empty().dtype == torch.float32:  # Gated DeltaNet's backward pass has kernels for half precision only
        return
    convolve_backward(empty(4, 8192), empty(4, 8192), empty(4, 8192), ints(range(4), "cpu"))
    for dim in (128, 16, 256) if thorough else (128,):
        gates, chunks = Gates(empty(4, 64), empty(32), empty(32)), Chunks(ints([0, 4], "cpu"), ints([0, 1], "cpu"))
        delta_rule_backward(empty(4, 32, dim), empty(4, 64, dim), gates, StateSpec(16, 32, dim, dim, 4), chunks)


if __name__ == "__main__":
    pretend_to_have(int(sys.argv[1]))
    # The widest heads take long to compile, and are left to the slow tests.
    work = partial(call_every_op, getattr(torch, sys.argv[2]), thorough=sys.argv[1:] != ["90", "bfloat16"])
    backend.compile_ahead(work)
    late = []
    triton.knobs.runtime.jit_cache_hook = lambda **call: late.append(call["repr"])
    backend.launch = check_instead_of_launching
    work()
    assert not late, f"not compiled ahead: {late}"
