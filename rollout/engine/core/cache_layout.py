"""Where in the cache's memory each layer keeps what it needs.

The memory is `[depth, pages, cell]`, so a page is `depth` cells that lie far apart. A cell is as large as the largest
thing that must be contiguous: one layer's keys for `PAGE` tokens, or one matrix of a recurrent state. If all layers are
alike, each so has one array of keys and one of values. Any page can serve any kind of layer.

Two arrays of the same form follow: the scales of FP8 keys and values, and each token's experts.
"""

import itertools
import math
from typing import NamedTuple

import torch

from ...kernels.backend import cdiv
from ...kernels.fp8 import FP8
from ...kernels.kv_layout import PAGE, SCALE_DTYPE, KVSpec, LayerCache
from ...kernels.state_layout import StateCache, StateRows, StateSpec
from ..models.base import Cache, Dimensions
from .cache_manager import PageNeeds


class _Place(NamedTuple):
    table: int
    starts: tuple[int, int]
    """Of the keys and of the values, in elements from the start of the page."""


class CacheLayout:
    def __init__(self, model: Dimensions, dtype: torch.dtype, fp8: bool = False) -> None:
        """`fp8` is for keys and values, by whose elements a cell is measured. A recurrent state stays in `dtype`."""
        self.model, self.dtype, self.kv_dtype = model, dtype, FP8 if fp8 else dtype
        self._attention = {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, KVSpec)}
        recurrent = {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, StateSpec)}
        dims = [layer.head_dim for layer in self._attention.values()]
        largest = max([*map(_size, self._attention.values()), *map(self._matrix_size, recurrent.values())])
        unit = PAGE * math.lcm(dtype.itemsize, *dims) if fp8 else math.lcm(PAGE, *dims)
        self._cell = cdiv(largest, unit) * unit
        self._per_scale = math.gcd(*dims) if fp8 else 0
        """A cell has room for one scale to so many elements."""
        self._depth = min(range(2, 2 * max(len(self._attention), 1) + 1), key=self._cost)
        windows, self._places = self._pack(self._depth)
        self._first_rows, cells = {}, 0
        for layer, alike in itertools.groupby(recurrent, key=recurrent.__getitem__):  # each kind starts a cell
            rows = cells * self._height(layer)
            for i in alike:
                self._first_rows[i], rows = rows, rows + StateRows.of(layer, dtype).end
            cells = cdiv(rows, self._height(layer))
        self.needs = PageNeeds(windows, cdiv(cells, self._depth))
        self._arrays = [
            (self._depth, self._cell, self.kv_dtype),
            (self._depth, self._cell // self._per_scale if self._per_scale else 0, SCALE_DTYPE),
            (model.routed_layers, PAGE * model.experts_per_token, torch.int16),
        ]
        self.page_bytes = sum(depth * size * kind.itemsize for depth, size, kind in self._arrays)

    def table(self, layer: int) -> int:
        return self._places[layer].table

    def cache(self, memory: torch.Tensor) -> Cache:
        model, (cells, scales, routes) = self.model, self._split(memory)
        layers: list[LayerCache | StateCache] = []
        for i, layer in enumerate(model.layers):
            if isinstance(layer, StateSpec):
                rows = cells.view(self.dtype)[..., : self._height(layer) * layer.width].unflatten(2, (-1, layer.width))
                layers.append(StateCache(layer, rows, self._first_rows[i]))
            else:
                places, heads = [divmod(start, self._cell) for start in self._places[i].starts], (layer.kv_heads, PAGE)
                parts = [_part(cells[cell], at, *heads, layer.head_dim) for cell, at in places]
                parts += [_part(scales[cell], at // self._per_scale, *heads) for cell, at in places if self._per_scale]
                layers.append(LayerCache(*parts))
        return Cache(layers, routes.view(model.routed_layers, routes.shape[1] * PAGE, model.experts_per_token))

    def by_page(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """The same memory as raw parts, each `[pages, any, any]`."""
        return [part.view(torch.int64).transpose(0, 1) for part in self._split(memory) if part.numel()]

    def _split(self, memory: torch.Tensor) -> list[torch.Tensor]:
        pages = len(memory) // self.page_bytes
        parts = memory.split([depth * pages * size * kind.itemsize for depth, size, kind in self._arrays])
        return [
            x.view(kind).view(depth, pages, size) for x, (depth, size, kind) in zip(parts, self._arrays, strict=True)
        ]

    def _matrix_size(self, layer: StateSpec) -> int:
        return layer.width**2 * self.dtype.itemsize // self.kv_dtype.itemsize

    def _height(self, layer: StateSpec) -> int:
        return self._cell // self._matrix_size(layer) * layer.width

    def _pack(self, depth: int) -> tuple[tuple[int | None, ...], dict[int, _Place]]:
        """Fill page tables with layers of one window. Routes lie by the first, which must then keep all its pages."""
        windows: list[int | None] = [None] if self.model.routed_layers or not self._attention else []
        places, end = {}, 0
        for i, layer in sorted(self._attention.items(), key=lambda item: -(item[1].window or math.inf)):
            keys, values = self._two_from(end, _size(layer))
            if windows[-1:] != [layer.window] or values + _size(layer) > depth * self._cell:
                windows.append(layer.window)
                keys, values = self._two_from(0, _size(layer))
            places[i], end = _Place(len(windows) - 1, (keys, values)), values + _size(layer)
        return tuple(windows), places

    def _two_from(self, start: int, size: int) -> tuple[int, int]:
        def fitted(at: int) -> int:
            return at if at % self._cell + size <= self._cell else cdiv(at, self._cell) * self._cell

        return fitted(start), fitted(fitted(start) + size)

    def _cost(self, depth: int) -> float:
        """The memory of a sequence that is four windows long, plus a little for the host's work on each table."""
        windows, _ = self._pack(depth)
        return depth * sum(1 if window else 4 for window in windows) * (1 + len(windows) / 100)


def _part(cells: torch.Tensor, start: int, *shape: int) -> torch.Tensor:
    return cells[:, start : start + math.prod(shape)].unflatten(1, shape)


def _size(layer: KVSpec) -> int:
    return layer.kv_heads * PAGE * layer.head_dim
