"""Typed calls to a worker, which may be in this process or in another."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

Args = ParamSpec("Args")
Result = TypeVar("Result")


class Callee:
    """A caller names the method through the class that declares it: `worker.call(ReplicaApi.stats)`."""

    id: str

    def call(
        self, method: Callable[Concatenate[Any, Args], Result], *args: Args.args, **_: Args.kwargs
    ) -> Future[Result]:
        """Start the method, with positional arguments. Calls may run at once and in any order."""
        return self.send(method.__qualname__, args)

    def send(self, method: str, args: tuple[Any, ...]) -> Future:
        raise NotImplementedError


class WorkerHandle(Callee):
    """To a client, the handle of rank 0 stands for the replica. Its id stays the same after a restart."""

    def record(self, topic: str, value: Any) -> None:
        """Store something where the replica looks when it is back. One in this process never comes back."""
