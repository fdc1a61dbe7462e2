"""What every format has in common: tensors that are listed first and read later."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from ....common.failures import BadWeightError, describe
from ....weights import quantisation
from ....weights.manifest import Shard
from ....weights.names import unwrapped_in_checkpoint

T = TypeVar("T")
Readers = dict[str, Callable[[], torch.Tensor]]

_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")


class Entry(NamedTuple):
    path: Path
    name: str
    read: Callable[[], torch.Tensor]
    offsets: tuple[int, ...] | None = None
    """Where it starts in the weight, if it is only a slice."""

    def tensor(self) -> torch.Tensor:
        if not (tensor := self.read()).numel():
            raise BadWeightError(
                f"{self.name} is empty, as ZeRO-3's placeholders are when a model is saved without gathering it; "
                "load the folder that DeepSpeed's save_checkpoint wrote, or gather the weights before saving"
            )
        return tensor

    def value(self) -> torch.Tensor | Shard:
        """As a loader or a source gives it."""
        return Shard(self.tensor(), self.offsets) if self.offsets else self.tensor()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name on whatever goes wrong."""
    try:
        yield
    except Exception as error:
        raise BadWeightError(f"cannot read {path}: {describe(error)}") from error


def require_inside(name: str, source: str) -> None:
    """`source` is the file that gives the `name` of another. Links may lead anywhere, as the hub's cache needs."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise BadWeightError(
            f"{source} names {name!r:.200}, which is no path inside the checkpoint's folder; "
            "move or link the files into the folder, and name them from there"
        )


def entries(path: Path, readers: Readers) -> list[Entry]:
    """Without the prefixes of trainers' wrappers, and without TRL's value head. FP8's scales come first.

    A checkpoint that has them but no config for them is so refused for that, and not for one of its weights.
    """
    quantisation.refuse_in_checkpoint(readers)
    found = (Entry(path, unwrapped_in_checkpoint(name), read) for name, read in readers.items())
    kept = (entry for entry in found if not entry.name.startswith("v_head."))
    return sorted(kept, key=lambda entry: not entry.name.endswith(quantisation.FP8_SCALES))


def model_state(tensors: Mapping[tuple[str, ...], T]) -> dict[str, T]:
    """Picks the model out of a nested training state, whose tensors are given by their keys from the top down."""
    homes = sorted({keys[:-1] for keys in tensors if keys[-1].endswith(".weight")})
    homes = [home for home in homes if home and home[-1] in _MODEL_KEYS] or homes or [()]
    if len(homes) > 1:
        raise BadWeightError(f"it holds several models, under {' and '.join(repr('.'.join(home)) for home in homes)}")
    if not (state := {keys[-1]: value for keys, value in tensors.items() if keys[:-1] == homes[0]}):
        raise BadWeightError("it holds no state dict of a model")
    return state
