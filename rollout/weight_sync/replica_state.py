"""A replica's state, and every way in which it can change."""

from typing import NamedTuple

EMPTY = "the engine has no weights yet (loader='empty'); call update_weights"
TORN = "a weight update failed after it had begun to write; a full update_weights makes the engine usable again"
BEHIND = "this replica has been restarted or has missed a weight update; it serves again after a full update_weights"
DROPPED = "the engine has slept with keep_weights=False; it serves again after a full update_weights"
OTHER_WEIGHTS = "after a restart, the loader gave other weights than before; a full update_weights is needed"


class ReplicaState(NamedTuple):
    """The coordinator on rank 0 owns it. The step loops and the clients get copies."""

    version: int = 0
    """The user's label of the weights."""
    epoch: int = 0
    """The number of its last update. Updates are numbered across all replicas of a pool."""
    latest_epoch: int = 0
    """The highest such number that it has heard of."""
    not_ready_reason: str | None = None
    """Why its weights cannot be used, if they cannot. Only a full update ends that."""
    asleep: bool = False
    random: bool = False
    """Whether its weights are still those of `loader="dummy"`."""

    @property
    def has_weights(self) -> bool:
        return self.not_ready_reason is None

    @property
    def serving(self) -> bool:
        return self.has_weights and not self.asleep

    def updated(self, version: int, epoch: int) -> "ReplicaState":
        return self._replace(version=version, epoch=epoch, not_ready_reason=None, random=False).heard_of(epoch)

    def heard_of(self, epoch: int) -> "ReplicaState":
        """A replica that learns of an update which it lacks stops serving."""
        state = self._replace(latest_epoch=max(self.latest_epoch, epoch))
        return state.lost_weights(BEHIND) if state.has_weights and state.epoch < state.latest_epoch else state

    def lost_weights(self, reason: str) -> "ReplicaState":
        return self._replace(not_ready_reason=reason)

    def slept(self, keep_weights: bool) -> "ReplicaState":
        return (self if keep_weights else self.lost_weights(DROPPED))._replace(asleep=True)

    def woken(self) -> "ReplicaState":
        return self._replace(asleep=False)
