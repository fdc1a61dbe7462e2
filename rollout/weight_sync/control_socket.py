"""Sockets that carry small messages, and at times raw bytes, for the length of one update."""

import contextlib
import secrets
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..common.deadline import Deadline
from ..distributed.network import bare, listen
from .messages import Message, decode, encode

_POLL_SECONDS = 0.05
_CONNECT_SECONDS = 20
_NUMBER_BYTES = 4
Expected = TypeVar("Expected", bound=Message)


class SocketClosedError(ConnectionError):
    """The other end has hung up, or its process has ended."""


class Address(NamedTuple):
    host: str
    port: int
    token: str


class ControlSocket:
    """Every wait ends by the deadline, or as soon as `watch` raises."""

    def __init__(self, connected: socket.socket, peer: str, deadline: Deadline, watch: Callable[[], None]) -> None:
        self._socket, self._peer, self.deadline, self.watch = connected, peer, deadline, watch
        self._unread = bytearray()
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message) -> None:
        self.send_bytes(memoryview(encode(message)))

    def send_bytes(self, data: memoryview) -> None:
        while data:
            data = data[self._retry(self._socket.send, data) :]

    def receive(self, *expected: type[Expected]) -> Expected:
        while (end := self._unread.find(b"\n")) < 0:
            if not self._read(_POLL_SECONDS):
                self._check()
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        if not isinstance(message := decode(line), expected):
            raise ConnectionError(f"{self._peer} sent {message!r:.200} out of turn")
        return message

    def receive_bytes(self, into: memoryview) -> None:
        count = min(len(into), len(self._unread))
        into[:count] = self._unread[:count]
        del self._unread[:count]
        while count < len(into):
            count += self._retry(self._socket.recv_into, into[count:])

    def has_message(self) -> bool:
        """Raises any error that the peer has reported. Not for a socket that carries raw bytes."""
        self._read(0)
        return bool(list(map(decode, self._unread.split(b"\n")[:-1])))

    def await_close(self) -> None:
        with contextlib.suppress(SocketClosedError):
            while True:
                self._read(_POLL_SECONDS)
                self._check()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too
        self._socket.close()

    def _read(self, seconds: float) -> bool:
        found = self._try(self._socket.recv, 1 << 16, seconds)
        self._unread += found or b""
        return bool(found)

    def _retry(self, operation: Callable[[Any], int], argument: memoryview) -> int:
        while (count := self._try(operation, argument, _POLL_SECONDS)) is None:
            self._check()
        return count

    def _check(self) -> None:
        self.watch()
        self.deadline.check(self._peer)

    def _try(self, operation: Callable[[Any], Any], argument: Any, seconds: float) -> Any:
        try:
            self._socket.settimeout(seconds)
            if result := operation(argument):
                return result
        except (TimeoutError, BlockingIOError):
            return None
        except OSError:
            pass
        raise SocketClosedError(f"lost the connection to {self._peer}")


class ControlListener:
    """Listens on `host` alone, for callers that know its token. Their sockets close with it."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self._listener.settimeout(_POLL_SECONDS)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_hex(16))
        self._controls: dict[int, ControlSocket] = {}

    def admit(self, peers: dict[int, str], deadline: Deadline, watch: Callable[[], None]) -> dict[int, ControlSocket]:
        """A socket to each of `peers`, by the number that it calls with."""
        token = self.address.token.encode()
        while absent := [peer for number, peer in peers.items() if number not in self._controls]:
            watch()
            deadline.check(absent[0])
            try:
                caller, _ = self._listener.accept()
            except TimeoutError:
                continue
            hello = _first_bytes(caller, len(token) + _NUMBER_BYTES, min(deadline.left + 0.1, 5))
            number = int.from_bytes(hello[len(token) :])
            if secrets.compare_digest(hello[: len(token)], token) and number in peers:
                self._controls[number] = ControlSocket(caller, peers[number], deadline, watch)
            else:
                caller.close()
        return dict(sorted(self._controls.items()))

    def close(self) -> None:
        for control in self._controls.values():
            control.close()
        self._listener.close()


def _first_bytes(caller: socket.socket, count: int, seconds: float) -> bytes:
    caller.settimeout(seconds)
    try:
        found = caller.recv(count)
    except OSError:
        return b""
    return found if len(found) == count else b""


def connect_to(address: Address, number: int, deadline: Deadline) -> socket.socket:
    host, port, token = address
    try:
        connected = socket.create_connection((bare(host), port), min(deadline.left + 1, _CONNECT_SECONDS))
    except OSError as error:
        raise ConnectionError(f"cannot reach the sending trainer rank at {bare(host)}:{port}: {error}") from error
    connected.sendall(token.encode() + number.to_bytes(_NUMBER_BYTES))
    return connected
