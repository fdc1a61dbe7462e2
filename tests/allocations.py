"""Counts the memory that tensors take, on any device."""

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that this thread made inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on the local tensors
        result = op(*args, **kwargs or {})
        given = self._storages((args, kwargs))
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        self.alive |= {storage: size for storage, size in self._storages(result).items() if storage not in given}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result

    @staticmethod
    def _storages(values):
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and not value.is_meta]
        return {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in tensors}
