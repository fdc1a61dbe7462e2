"""The trainer's side of exact logprobs: the engine's ops inside a transformers model, with a backward pass."""
