"""The updates of `LLMRayActor`. No call marks the end of one, so it commits once all weights have come."""

from collections.abc import Callable

import torch

from ...common.failures import BadWeightError, describe, failing_as
from ...engine.client.engine_client import EngineClient
from ...errors import NotReadyError, WeightSyncError
from ...weight_sync.buckets import checksum
from ...weights.coverage import Coverage
from ...weights.manifest import Manifest
from ...weights.regions import WeightSlice
from .feed import WeightFeed


class Updates:
    """The rest of a failed update is refused, or it and the start of the next would make up one model of two versions.

    So a failed update lasts until all its weights have been named, or its first is named again.
    """

    def __init__(self, engine: EngineClient, timeout: float) -> None:
        self._engine, self._manifest, self._timeout = engine, engine._connection().model.manifest, timeout
        self._round: _Round | None = None
        self._feed: WeightFeed | None = None
        self._stragglers: dict[str, int | None] = {}

    @property
    def under_way(self) -> bool:
        return self._feed is not None and not self._feed.call.done()

    @failing_as(WeightSyncError, "weight update")
    def add(self, name: str, fetch: Callable[[], torch.Tensor]) -> None:
        """Returns once the tensor has been read, and for the last of an update, once that is committed."""
        try:
            try:
                tensor = fetch()  # before any check, since the trainer is waiting in its broadcast
            finally:
                weight = self._count(name)
            if weight and self._round:
                self._pass_on(self._round, weight, name, tensor)
            elif weight and self._stragglers.pop(weight.name) not in (None, checksum(tensor.flatten())):
                raise BadWeightError(f"{name} differs from the weight that the config ties it to")
        except Exception as error:
            self._end_feed()
            if self._round:
                self._round.failure = self._round.failure or describe(error)
            raise
        finally:
            if self._round and not self._round.missing_elements:
                self._stragglers, self._round = self._round.stragglers(), None

    def start_afresh(self) -> None:
        self._end_feed()
        self._round, self._stragglers = None, {}

    def require_none_under_way(self) -> None:
        """A call that waited for the update would keep the actor from receiving the rest of it."""
        if self._round and self.under_way:
            try:
                self._round.coverage.require_all()
            except BadWeightError as error:
                raise NotReadyError(f"a weight update is under way, and is {error}") from None

    def _count(self, name: str) -> WeightSlice | None:
        weight = self._manifest.locate(name)
        if weight and weight.name in self._manifest.optional:  # the update would end before an MTP head that came last
            return None
        if weight and weight.name not in self._stragglers:
            if self._round is None or weight == self._round.first:
                self.start_afresh()
                self._round = _Round(weight, self._manifest)
            self._round.count(weight)
        return weight

    def _pass_on(self, current: "_Round", weight: WeightSlice, name: str, tensor: torch.Tensor) -> None:
        if current.failure:
            raise BadWeightError(f"send all weights again, from {current.first.name} on; before: {current.failure}")
        self._feed = self._feed or WeightFeed(self._engine, self._timeout)
        self._feed.give(name, tensor)
        if (first_name := self._manifest.first_name(weight.name)) in self._manifest.tied.values():
            current.checksums[first_name] = checksum(tensor.flatten())
        if not current.missing_elements:
            call = self._feed.call
            self._end_feed()
            call.result()

    def _end_feed(self) -> None:
        if feed := self._feed:
            self._feed = None
            feed.end()


class _Round:
    """What the trainer has named of one version."""

    def __init__(self, first: WeightSlice, manifest: Manifest) -> None:
        self.first, self.coverage, self.missing_elements = first, Coverage(manifest), manifest.size
        self.failure: str | None = None
        self.checksums: dict[str, int] = {}
        self._manifest, self._unnamed = manifest, {*manifest.tied, *manifest.tied.values()}

    def count(self, weight: WeightSlice) -> None:
        self.missing_elements -= sum(region.size for region in self.coverage.add(weight))
        self._unnamed.discard(weight.name)

    def stragglers(self) -> dict[str, int | None]:
        """The names of tied weights that may still come, as in a `state_dict`, and the checksums that they need."""
        known = {} if self.failure else self.checksums
        return {name: known.get(self._manifest.first_name(name)) for name in self._unnamed}
