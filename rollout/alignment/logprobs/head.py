"""Runs a causal LM up to its head, so that the head can then be run a chunk at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ...errors import ConfigError
from ..wrappers import place_of_head

Step = Callable[[torch.Tensor], torch.Tensor]


class Deferred(NamedTuple):
    """What a model was about to do when it reached its head."""

    hidden: torch.Tensor
    autocast: torch.autocast
    finish: Step
    """What it does to the head's result, such as Gemma's soft cap."""


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one instance for a while. A submodule of that name stays registered."""
    attributes, before = vars(owner), vars(owner).get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before


def without_head(causal_lm: Any, forward: Callable[[], Any]) -> tuple[Any, Deferred]:
    """Call `forward` with a stand-in for the head, which answers with one row of made-up logits."""
    head = causal_lm.get_output_embeddings()
    stand_in = _StandIn(head, getattr(head, "out_features", None) or causal_lm.config.get_text_config().vocab_size)
    with shadowed(*place_of_head(causal_lm), stand_in):
        output = forward()
    if len(stand_in.calls) == 1 and isinstance(output.logits, _Traced):
        (hidden, autocast, probe), replay = stand_in.calls[0], output.logits.replay
        logits = output.logits.detach().as_subclass(torch.Tensor)
        # A mere cast is left out, since the logprob kernel adds in another order for another dtype.
        if torch.equal(logits.float(), probe.float()):
            return output, Deferred(hidden, autocast, lambda logits: logits)
        with autocast:
            if torch.equal(replay(probe.repeat(1, 2, 1)), torch.cat([logits, logits], dim=1)):
                return output, Deferred(hidden, autocast, replay)
    raise ConfigError(f"{type(causal_lm).__name__} does not get its logits row by row from one call of its head")


class _StandIn:
    def __init__(self, head: nn.Module, vocab_size: int) -> None:
        self._head, self._vocab_size = head, vocab_size
        self.calls: list[tuple[torch.Tensor, torch.autocast, torch.Tensor]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        kind = hidden.device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        probe = torch.linspace(-1000, 1000, self._vocab_size, dtype=torch.float32).to(hidden)[None, None]
        self.calls.append((hidden, autocast, probe))
        traced = probe.clone().as_subclass(_Traced)
        traced.replay = torch.clone  # since the ops may work in place
        return traced


class _Traced(torch.Tensor):
    """It remembers the ops that led to it from the head's result, and can repeat them on other logits."""

    replay: Step

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        assigns = func is torch.Tensor.__setitem__
        if isinstance(target := args[0] if assigns else result, _Traced):
            steps = [getattr(value, "replay", lambda _, value=value: value) for value in args]

            def replay(logits: torch.Tensor) -> torch.Tensor:
                values = [step(logits) for step in steps]
                made = func(*values, **kwargs or {})
                return values[0] if assigns else made

            target.replay = replay
        return result
