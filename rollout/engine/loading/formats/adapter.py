"""An adapter that PEFT has saved, laid over its base model's checkpoint."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ....common.failures import BadWeightError
from ....weights.adapter import Adapter, require_plain_lora
from ....weights.manifest import Manifest
from ..checkpoint import ADAPTER_CONFIG, Checkpoint
from .entries import Entry, reading

_HEAD = "lm_head.weight"


class SavedAdapter(Adapter):
    def __init__(self, home: Checkpoint, stored: Iterable[Entry], manifest: Manifest) -> None:
        if (settings := home.json(ADAPTER_CONFIG)) is None:
            raise BadWeightError(f"the adapter in {home.name} has no {ADAPTER_CONFIG}")
        with reading(Path(home.name, ADAPTER_CONFIG)):
            require_plain_lora(settings)
        if not (entries := {entry.name: entry for entry in stored}):
            raise BadWeightError(f"the adapter in {home.name} holds no weights")
        with reading(next(iter(entries.values())).path):
            super().__init__(settings, {name: entry.tensor() for name, entry in entries.items()}, manifest)
        self.require_tied(f"pass config={{'tie_word_embeddings': False}} to use the adapter in {home.name}")
        self._saved = {name: entries[given] for name, given in self.saved.items()}

    def over(self, base: Iterable[Entry], base_is_tied: bool) -> Iterator[Entry]:
        """The base model's weights, with those that the adapter saved in their place."""
        seen, embedding, shapes = set(self._saved), None, self._manifest.shapes
        for entry in base:
            with reading(entry.path):
                if (piece := self._manifest.locate(entry.name)) is None:
                    continue
            seen.add(piece.name)
            if piece.region.shape == shapes.get(_HEAD) and piece.name != _HEAD:
                saved = self._saved.get(piece.name)  # a module's saved copy is not what the head is tied to
                embedding = saved if saved and ".base_layer." in saved.name else entry
            if piece.name not in self._saved:
                yield entry
        yield from (entry._replace(name=name) for name, entry in self._saved.items())
        if base_is_tied and embedding and _HEAD not in seen:
            yield embedding._replace(name=_HEAD)
