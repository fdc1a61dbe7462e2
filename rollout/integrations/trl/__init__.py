"""Makes TRL's trainers generate through an engine or a pool. See docs/trl.md."""

from .asynchronous import async_trainer
from .backend import attach

__all__ = ["async_trainer", "attach"]
