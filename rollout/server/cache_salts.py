"""Trainers change `cache_salt` with the weights, so that no request reuses what earlier weights have computed."""

import threading

from ..engine.client.session import ClientSession
from ..engine.protocol import ReplicaApi


class CacheSalts:
    """The engine has one prefix cache for all salts. Only an update with `keep_cache` leaves stale pages in it."""

    def __init__(self, session: ClientSession) -> None:
        self._session, self._lock = session, threading.Lock()
        self._salt: str | None = None
        self._epoch = 0
        """That of the latest update before the cache was last emptied."""

    def apply(self, salt: str | None) -> None:
        """If the salt has changed, and the weights have too, empty the cache. It must not run in the event loop."""
        if salt is None:
            return
        with self._lock:
            if salt == self._salt:
                return
            states = self._session.replicas.ask(lambda replica: replica.call(ReplicaApi.state))
            if (epoch := max(state.epoch for state in states.values())) != self._epoch:
                self._session.clear_cache(preempt=False)
            self._salt, self._epoch = salt, epoch
