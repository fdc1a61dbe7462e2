"""What travels on an update's control sockets, as one line of JSON each."""

import json
from typing import Any, NamedTuple, get_args

from ..common.failures import StepError
from ..device.ipc import IpcDeniedError


class Ack(NamedTuple):
    """The last message has been dealt with, or a worker is ready for the first."""


class JoinGroup(NamedTuple):
    """Every worker is ready, so the process group can form."""


class BucketHeader(NamedTuple):
    number: int
    pieces: list[Any]
    size: int
    checksum: int


class Offer(NamedTuple):
    """A trainer rank has this slice. The sending rank answers with `Wanted`."""

    piece: Any


class Wanted(NamedTuple):
    regions: list[Any]


class BlockHeader(NamedTuple):
    """Raw bytes follow."""

    checksum: int


class End(NamedTuple):
    """No more weights follow."""


class Failure(NamedTuple):
    message: str
    ipc_denied: bool = False


Message = Ack | JoinGroup | BucketHeader | Offer | Wanted | BlockHeader | End | Failure
_MESSAGES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message]).encode() + b"\n"


def decode(line: bytes | bytearray) -> Any:
    """Raises the error that a peer reports."""
    kind, fields = json.loads(line)
    if isinstance(message := _MESSAGES[kind](*fields), Failure):
        raise (IpcDeniedError if message.ipc_denied else StepError)(message.message)
    return message
