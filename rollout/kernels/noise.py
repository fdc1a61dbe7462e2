"""Gumbel noise as a pure function of (key, position, counter), built on the SplitMix64 finaliser."""

import torch

from .backend import jit, tl

_GOLDEN, _FIRST, _SECOND = (c - (1 << 64) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def gumbel_reference(key: torch.Tensor, position: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    bits = _shifted(_mix_reference(_mix_reference(key, position), counter), 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _shifted(x: torch.Tensor, by: int) -> torch.Tensor:
    return (x >> by) & ((1 << 64 - by) - 1)


def _mix_reference(state: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    x = state + (step.long() + 1) * _GOLDEN
    x = (x ^ _shifted(x, 30)) * _FIRST
    x = (x ^ _shifted(x, 27)) * _SECOND
    return x ^ _shifted(x, 31)


@jit
def gumbel(key, position, counter):
    bits = _mix(_mix(key.to(tl.uint64), position), counter) >> 32
    uniform = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win on the smallest uniforms, where `1 - uniform` would round their digits away.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0)))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1.0 - uniform)))


@jit
def _mix(state, step):
    x = state + (step + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
