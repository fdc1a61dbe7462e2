"""Reads a trainer's module as Hugging Face weights, however it is wrapped, sharded or adapted.

DeepSpeed and PEFT are recognised by their classes' names and attributes, and never imported.
"""

from .groups import implied_group
from .weights import ModuleWeights

__all__ = ["ModuleWeights", "implied_group"]
