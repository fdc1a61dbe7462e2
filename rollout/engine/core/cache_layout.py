"""Where in the cache's memory each layer keeps what it needs.

The memory is `[depth, pages, cell]`, so a page is `depth` cells that lie far apart. A cell is as large as the largest
thing that must be contiguous: one layer's keys for `PAGE` tokens, or one matrix of a recurrent state. If all layers are
alike, each so has one array of keys and one of values. Any page can serve any kind of layer.
"""

import math
from typing import NamedTuple

import torch

from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE, KVSpec, LayerCache
from ...kernels.state_layout import StateCache, StateRows, StateSpec
from ..models.base import Cache, Dimensions
from .cache_manager import PageNeeds


class _Place(NamedTuple):
    table: int
    starts: tuple[int, int]
    """Of the keys and of the values, in elements from the start of the page."""


class CacheLayout:
    def __init__(self, model: Dimensions, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._attention = {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, KVSpec)}
        recurrent = {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, StateSpec)}
        assert len(set(recurrent.values())) <= 1, "states run through cells in rows of one width"
        largest = max([*map(_size, self._attention.values()), *(layer.width**2 for layer in recurrent.values())])
        unit = math.lcm(PAGE, *(layer.head_dim for layer in self._attention.values()))
        self._cell = cdiv(largest, unit) * unit
        self._depth = min(range(2, 2 * max(len(self._attention), 1) + 1), key=self._cost)
        windows, self._places = self._pack(self._depth)
        self._first_rows, rows, state_pages = {}, 0, 0
        for i, layer in recurrent.items():
            self._first_rows[i], rows = rows, rows + StateRows.of(layer, dtype).end
            state_pages = cdiv(rows, self._depth * self._height(layer))
        self.needs = PageNeeds(windows, state_pages)
        routes = PAGE * model.routed_layers * model.experts_per_token * torch.int16.itemsize
        self.page_bytes = self._depth * self._cell * dtype.itemsize + routes

    def table(self, layer: int) -> int:
        return self._places[layer].table

    def cache(self, memory: torch.Tensor) -> Cache:
        model, pages = self._model, len(memory) // self.page_bytes
        cells, routes = memory.tensor_split([self._depth * pages * self._cell * self._dtype.itemsize])
        cells = cells.view(self._dtype).view(self._depth, pages, self._cell)
        layers: list[LayerCache | StateCache] = []
        for i, layer in enumerate(model.layers):
            if isinstance(layer, StateSpec):
                rows = cells[..., : self._height(layer) * layer.width].unflatten(2, (-1, layer.width))
                layers.append(StateCache(layer, rows, self._first_rows[i]))
            else:
                places = (divmod(start, self._cell) for start in self._places[i].starts)
                parts = (cells[cell, :, at : at + _size(layer)] for cell, at in places)
                layers.append(LayerCache(*(part.unflatten(1, (-1, PAGE, layer.head_dim)) for part in parts)))
        return Cache(layers, routes.view(torch.int16).view(model.routed_layers, pages * PAGE, model.experts_per_token))

    def by_page(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """The same memory as raw parts, each `[pages, any, any]`."""
        pages, cell = len(memory) // self.page_bytes, self._cell * self._dtype.itemsize // 8
        cells, routes = memory.view(torch.int64).tensor_split([self._depth * pages * cell])
        parts = [cells.view(self._depth, pages, cell)]
        parts += [routes.view(self._model.routed_layers, pages, -1)] if len(routes) else []
        return [part.transpose(0, 1) for part in parts]

    def _height(self, layer: StateSpec) -> int:
        return self._cell // layer.width**2 * layer.width

    def _pack(self, depth: int) -> tuple[tuple[int | None, ...], dict[int, _Place]]:
        """Fill page tables with layers of one window. Routes lie by the first, which must then keep all its pages."""
        windows: list[int | None] = [None] if self._model.routed_layers or not self._attention else []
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


def _size(layer: KVSpec) -> int:
    return layer.kv_heads * PAGE * layer.head_dim
