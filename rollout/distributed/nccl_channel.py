"""A receiver's end of a bare NCCL communicator, for trainers that call NCCL themselves and not through torch.

The communicator is non-blocking: every call returns at once, and is then polled. Only such a one can be aborted safely
while it waits for a peer.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent import futures

import torch

from ..common.deadline import Deadline, in_torch_thread
from . import nccl
from .network import is_own
from .process_group import GroupInitInfo

ID_BYTES = 128
# From nccl.h.
_SUCCESS, _IN_PROGRESS = 0, 7
_UINT8, _FLOAT32, _SUM = 1, 7, 0
_CONFIG_MAGIC, _CONFIG_VERSION = 0xCAFEBEEF, 21400


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * ID_BYTES)]


class _Config(ctypes.Structure):
    """`ncclConfig_t` as NCCL 2.14 had it. Later releases read its version, and use defaults for their other fields."""

    _fields_ = [
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that torch has loaded."""
    library, pointer, number, size = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    library.ncclCommInitRankConfig.argtypes = [pointer, number, _UniqueId, number, pointer]
    library.ncclAllReduce.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    library.ncclBroadcast.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    library.ncclCommGetAsyncError.argtypes = [pointer, pointer]
    library.ncclCommAbort.argtypes = [pointer]
    library.ncclGetErrorString.argtypes, library.ncclGetErrorString.restype = [number], ctypes.c_char_p
    library.ncclGetLastError.argtypes, library.ncclGetLastError.restype = [pointer], ctypes.c_char_p
    return library


class NcclChannel:
    """Its `init_info.id` is NCCL's unique id, in hex. It works on the calling thread's device and stream.

    After any failure it must be closed, and a new one made.
    """

    def __init__(self, init_info: GroupInitInfo, device: torch.device) -> None:
        self.init_info, self.device = init_info, device
        self._communicator = ctypes.c_void_p()
        self._lock, self._closed = threading.Lock(), False
        """The lock is held during each call of NCCL, so that `close` cannot free the communicator under it."""
        self._in_use: torch.Tensor | None = None
        """What a kernel may still write to."""

    def connect(self, deadline: Deadline, watch: Callable[[], None]) -> None:
        identity, _, host, _, rank, size = self.init_info
        if nccl.setting("NCCL_SOCKET_IFNAME") == "lo" and not is_own(host):
            raise ConnectionError(
                f"the trainer is on another machine, {host}, but NCCL keeps to loopback here; "
                "start the workers with NCCL_SOCKET_IFNAME set to the interface that leads there"
            )
        unique_id = _UniqueId.from_buffer_copy(bytes.fromhex(identity))
        config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, _CONFIG_VERSION, 0)
        self._call(
            "ncclCommInitRankConfig", ctypes.byref(self._communicator), size, unique_id, rank, ctypes.byref(config)
        )
        deadline.poll(self._is_ready, "the nccl group to form", watch)
        # The trainer tests its new communicator with this all-reduce, which needs every rank.
        probe = torch.zeros(1, dtype=torch.float32, device=self.device)
        self._run("ncclAllReduce", probe, (_FLOAT32, _SUM), deadline, watch)

    def receive_from(self, root: int, data: torch.Tensor, deadline: Deadline, watch: Callable[[], None]) -> None:
        """Fill `data`, which is bytes. NCCL broadcasts every dtype as bytes, so the root may name another."""
        self._run("ncclBroadcast", data, (_UINT8, root), deadline, watch)

    def close(self) -> None:
        """Also ends a kernel that waits for a peer. Any thread may call this."""
        futures.wait([in_torch_thread(self._abort)], timeout=2)

    def _run(
        self, name: str, data: torch.Tensor, arguments: tuple[int, int], deadline: Deadline, watch: Callable[[], None]
    ) -> None:
        """A collective in place. Nothing here waits in CUDA, where no deadline could end the wait."""
        self._in_use, stream, what = data, torch.cuda.current_stream(self.device), f"the trainer's {name}"
        self._call(
            name, data.data_ptr(), data.data_ptr(), len(data), *arguments, self._communicator, stream.cuda_stream
        )
        deadline.poll(self._is_ready, what, watch)  # only then is the kernel on the stream
        done = stream.record_event()
        # In this order, since a kernel also ends when it is aborted.
        deadline.poll(lambda: all([done.query(), self._is_ready()]), what, watch)
        self._in_use = None

    def _is_ready(self) -> bool:
        """Whether the last call has been carried out. Raises any error that NCCL's threads have met."""
        state = ctypes.c_int()
        self._call("ncclCommGetAsyncError", self._communicator, ctypes.byref(state))
        _check(state.value)
        return state.value == _SUCCESS

    def _call(self, name: str, *arguments: object) -> None:
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("the nccl group has been closed")
            _check(getattr(_library(), name)(*arguments))

    def _abort(self) -> None:
        with self._lock:
            was_open, self._closed = not self._closed and bool(self._communicator), True
        if was_open:
            with torch.cuda.device(self.device):
                _library().ncclCommAbort(self._communicator)
        self._in_use = None


def _check(result: int) -> None:
    if result not in (_SUCCESS, _IN_PROGRESS):
        texts = filter(None, (_library().ncclGetErrorString(result), _library().ncclGetLastError(None)))
        raise ConnectionError(f"NCCL failed: {b': '.join(texts).decode(errors='replace').strip()}")
