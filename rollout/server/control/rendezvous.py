"""Gets NCCL's unique id from the `TCPStore` that a trainer hosts."""

import contextlib
import pickletools
import socket
from collections.abc import Callable

from torch import distributed as dist

from ...common.deadline import Deadline, in_torch_thread
from ...distributed.lifeline import connect_lifeline
from ...distributed.nccl_channel import ID_BYTES
from ...distributed.network import bare, own_address_towards

_ID_KEY = "broadcast_from/0/0"
_MAX_PICKLE_BYTES = 4096
_LISTEN_SECONDS = 60
"""A trainer opens its store as it sends its request, so a port that stays closed for longer is the wrong one."""


def reach_store(host: str, port: int, deadline: Deadline, watch: Callable[[], None]) -> socket.socket:
    """Wait until the store listens. Nothing is sent on the socket, which ends when the trainer does."""
    own_address_towards(host, port)  # fails at once if the host is unknown, or no route leads there
    lifeline = None

    def connect() -> bool:
        nonlocal lifeline
        return (lifeline := connect_lifeline((bare(host), port))) is not None

    Deadline(min(deadline.left, _LISTEN_SECONDS)).poll(connect, f"the trainer's store at {host}:{port}", watch)
    assert lifeline
    return lifeline


def fetch_unique_id(host: str, port: int, workers: int, deadline: Deadline, watch: Callable[[], None]) -> bytes:
    """The trainer stores the id once a client has connected for every rank, so this makes one for each worker."""
    what = f"the NCCL id in the store at {host}:{port}, which comes once world_size ranks have connected"

    def fetch() -> bytes:
        for _ in range(workers):
            watch()
            # Any world size makes a client count itself.
            store = dist.TCPStore(bare(host), port, workers + 1, is_master=False, timeout=deadline.torch_timeout)
        deadline.poll(lambda: store.check([_ID_KEY]), what, watch)
        return store.get(_ID_KEY)

    fetching = in_torch_thread(fetch)  # a store's calls have no timeout if its process is stopped
    deadline.poll(fetching.done, what, watch)
    return unique_id_in(fetching.result())


def unique_id_in(pickled: bytes) -> bytes:
    """The pickle is only scanned for its bytes of that length. Nothing that it names is imported or called."""
    with contextlib.suppress(ValueError):
        arguments = [argument for _, argument, _ in pickletools.genops(pickled[:_MAX_PICKLE_BYTES])]
        if len(found := [each for each in arguments if isinstance(each, bytes) and len(each) == ID_BYTES]) == 1:
            return found[0]
    raise ConnectionError(f"the key {_ID_KEY} of the trainer's store does not hold a pickled NCCL id")
