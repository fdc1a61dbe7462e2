"""Drives the two ops of a Gated DeltaNet layer as the engine does."""

import itertools

import torch
from torch.nn import functional

from rollout.kernels.convolution import convolve
from rollout.kernels.delta_blocks import Gates
from rollout.kernels.delta_rule import delta_rule
from rollout.kernels.kv_layout import PAGE
from rollout.kernels.state_layout import StateCache, StateMetadata, StateRows, Wave

from .helpers import ints


class DeltaNet:
    """Sequences of inputs, and states whose pages are shuffled and start as NaN."""

    def __init__(self, device, dtype, spec, sequences, length, states, depth=3):
        self.spec, self.ops, width = spec, (convolve, delta_rule), spec.width
        columns = spec.channels + 2 * spec.value_heads
        self.inputs = torch.randn(sequences, length, columns, device=device).to(dtype)
        self.weight = (torch.randn(spec.taps, spec.channels, device=device) / 2).to(dtype)
        self.log_rate = torch.linspace(-8, 3, spec.value_heads, device=device).to(dtype)
        self.bias = torch.randn(spec.value_heads, device=device).to(dtype)
        pages = -(-(width + StateRows.of(spec, dtype).end) // (depth * 2 * width))
        cells = torch.full((depth, states * pages, 2 * width + 1, width), torch.nan, dtype=dtype, device=device)
        self.cache = StateCache(spec, cells[:, :, :-1], first_row=width)
        self.pages = torch.cat([torch.randperm(states * pages).view(states, -1), torch.full((1, pages), -1)])

    def prefill(self, *segments):
        """Each is a sequence, a start, a stop, the state to start from or -1, and the state to end with."""
        lengths = [stop - start for _, start, stop, _, _ in segments]
        entries = [i for i, length in enumerate(lengths) for _ in range(length)]
        positions = [at for _, start, stop, _, _ in segments for at in range(start, stop)]
        table, bounds = self.pages[torch.tensor(segments)[:, 3:]], [0, *itertools.accumulate(lengths)]
        blocks = [row for row, at in enumerate(positions) if at % PAGE == 0]
        wave = Wave(range(len(segments)), range(len(blocks)), range(len(entries)))
        x = torch.cat([self.inputs[sequence, start:stop] for sequence, start, stop, _, _ in segments])
        return self.run(x, self.metadata(table, entries, positions, bounds, [*blocks, 0]), wave).split(lengths)

    def decode(self, *rows):
        """Each is a sequence, a position, and its states for even and odd blocks."""
        sequences, positions = torch.tensor(rows)[:, :2].T
        batch = self.metadata(self.pages[torch.tensor(rows)[:, 2:]], range(len(rows)), positions)
        return self.run(self.inputs[sequences, positions], batch, None)

    def metadata(self, *fields):
        return StateMetadata(*(ints(field, self.inputs.device) for field in fields))

    def run(self, x, batch, wave):
        spec = self.spec
        qkv, out = (x.new_full((len(x), heads, spec.width), torch.nan) for heads in (spec.heads, spec.value_heads))
        self.ops[0](x, self.weight, self.cache, batch, wave, qkv)
        self.ops[1](qkv, Gates(x[:, spec.channels :], self.log_rate, self.bias), self.cache, batch, wave, out)
        return out[..., : spec.value_dim]

    def exact(self, sequence):
        """Token by token in fp64, from the convolution's result as it is rounded."""
        spec, x = self.spec, self.inputs[sequence].double()
        padded = functional.pad(x[:, : spec.channels].T, (spec.taps - 1, 0))
        qkv = functional.silu(functional.conv1d(padded, self.weight.double().T[:, None], groups=spec.channels)).T
        q, k, v = (
            qkv.to(self.inputs.dtype).double().tensor_split([n * spec.key_heads * spec.key_dim for n in (1, 2)], 1)
        )
        q, k = (each.unflatten(1, (spec.key_heads, -1)) for each in (q, k))
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        q, k = (each.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)[..., None] for each in (q, k))
        b, a = x[:, spec.channels :, None, None].chunk(2, dim=1)
        decay = (-self.log_rate.double().exp()[:, None, None] * functional.softplus(a + self.bias[:, None, None])).exp()
        matrix, outputs = x.new_zeros(spec.value_heads, spec.value_dim, spec.key_dim), []
        for t, value in enumerate(v.unflatten(1, (spec.value_heads, -1, 1))):
            matrix = matrix * decay[t]
            matrix = matrix + b[t].sigmoid() * (value - matrix @ k[t]) @ k[t].mT
            outputs.append((matrix @ q[t])[..., 0] / spec.key_dim**0.5)
        return torch.stack(outputs)
