"""How a kernel is compiled and launched, and what is known of the chip."""

import functools
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import AsyncCompileMode, JITFunction, jit
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor


class Chip(NamedTuple):
    """What tile shapes are chosen from."""

    multiprocessors: int
    shared_memory: int
    hopper: bool
    """Whether it has the tensor copy engine and dependent launches, as Hopper and later do."""
    wgmma: bool = False
    """Whether a dot of 64 rows or more reads its right operand from shared memory, as on Hopper alone."""


H100 = Chip(multiprocessors=132, shared_memory=232_448, hopper=True, wgmma=True)


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return H100
    found: Any = torch.cuda.get_device_properties(device)
    return Chip(found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9, found.major == 9)


def use_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def uses_pdl() -> bool:
    return torch.cuda.is_initialized() and chip(torch.device("cuda", torch.cuda.current_device())).hopper


class Tiles(TensorDescriptor):
    """A matrix as the copy engine reads it. The driver checks it, so Triton's slower checks are left out."""

    def __post_init__(self) -> None:
        pass

    @classmethod
    def of(cls, matrix: torch.Tensor, rows: int, columns: int) -> "Tiles":
        return cls(matrix, list(matrix.shape), list(matrix.stride()), [rows, columns])


_rehearsed: ContextVar[set[Any]] = ContextVar("rehearsed")
_launched: dict[Hashable, tuple[Any, list[Any]]] = {}
"""Compiled kernels and their named arguments. Triton's own search for them takes longer than a small kernel runs."""
_MOST_LAUNCHED = 1 << 14


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **meta: Any) -> None:
    if (rehearsed := _rehearsed.get(None)) is not None:
        rehearsed.add(kernel.warmup(*args, grid=grid, **meta, **launch_options()))
    elif not isinstance(kernel, JITFunction):  # Triton's interpreter
        kernel[grid](*args, **meta, **launch_options())
    elif known := _launched.get(key := (id(kernel), driver.active.get_current_device(), _traits(args), *meta.items())):
        known[0][(*grid, 1, 1)](*args, *known[1])
    else:
        if len(_launched) >= _MOST_LAUNCHED:
            _launched.clear()
        meta |= launch_options()
        _launched[key] = kernel[grid](*args, **meta), [meta[name] for name in kernel.arg_names[len(args) :]]


def _traits(args: tuple[Any, ...]) -> Hashable:
    """More than Triton compiles a kernel for, so that its rules need not be known."""
    traits: list[Any] = []
    for arg in args:
        if arg is None or (kind := type(arg)) is int:
            traits.append(arg)
        elif kind is Tiles:
            traits.append((arg.base.dtype, *arg.block_shape))
        elif isinstance(arg, torch.Tensor):
            traits.append((arg.dtype, arg.data_ptr() % 128))
        else:
            traits.append((kind, _traits(arg) if isinstance(arg, tuple) else arg))
    return tuple(traits)


def compile_ahead(work: Callable[[], None]) -> None:
    """Compile side by side the kernels that `work` would launch. Any that fails does so again when it is launched."""

    def rehearse() -> None:
        _rehearsed.set(set())
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "rollout-compile") as threads:
            with AsyncCompileMode(threads, ignore_errors=True):
                work()
            for pending in _rehearsed.get():
                threads.submit(_build_launcher, pending)

    copy_context().run(rehearse)  # Triton's mode is a context variable too, which Ctrl-C would leave set


def _build_launcher(pending: Any) -> None:
    """Only to fill the cache on disk. It is dropped, since Triton 3.6 mixes up launchers that are loaded at once."""
    kernel = pending.result()
    driver.active.launcher_cls(kernel.src, kernel.metadata)


def launch_options() -> dict[str, bool]:
    """Contraction is off, so that a kernel's roundings are the ones that its source shows."""
    pdl = uses_pdl()
    return {"enable_fp_fusion": False, "launch_pdl": pdl, "PDL": pdl}


@jit
def pdl_wait(PDL: tl.constexpr):
    """A kernel calls it before it touches memory, since a dependent launch does not wait for the kernel before."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@jit
def pdl_start_next(PDL: tl.constexpr):
    """Let the next kernel start, once all of this one's programs have come this far."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@jit
def load_hot(pointer, mask=None, other=None):
    """Load something small that every layer or step needs, and keep the stream of weights from evicting it from L2."""
    return tl.load(pointer, mask=mask, other=other, eviction_policy="evict_last")


@jit
def store_hot(pointer, value, mask):
    """Store what the next kernel reads and the next layer overwrites, so that it need never leave L2."""
    tl.store(pointer, value, mask=mask, eviction_policy="evict_last")


@jit
def as_mask(condition):
    """One condition for a whole tile. Triton's interpreter loses the type of a comparison that it has to broadcast."""
    return tl.full([1, 1], condition.to(tl.int32), tl.int32) > 0


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
