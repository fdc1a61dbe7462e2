"""Triton ops, each beside the torch reference that is also its CPU path.

Ops take plain tensors. On a GPU, a row's result never depends on the other rows of its batch:
docs/exact-logprobs.md fixes the order of every sum and every point of rounding.
"""
