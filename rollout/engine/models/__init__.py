"""The models: native families on the engine's own kernels, and any other through transformers' modules."""
