"""Python imports this as it starts. It lets a fork server run the command, and exits as the fork does."""

import contextlib
import marshal
import os
import signal
import socket
import sys


def run_in_a_fork(folder, server):
    """Returns only if the server declines."""
    fds = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing had one of its own
            fds += [fd] if os.get_inheritable(fd) else []
    request = {"arguments": sys.orig_argv[1:], "variables": dict(os.environ), "cwd": os.getcwd(), "fds": fds}
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(f"{folder}/{server}")
        socket.send_fds(connection, [b"-"], fds)
        connection.sendall(marshal.dumps(request | {"pid": os.getpid()}))
        try:
            status = marshal.load(replies)
        except (EOFError, OSError):  # Python would only print the error, and run the command a second time
            print("the tests' fork server has died", file=sys.stderr, flush=True)
            status = 1
    if status is None:
        return
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


asked = os.environ.pop("TESTS_FORK_THIS", None)
if folder := os.environ.get("TESTS_FORK_SERVERS"):
    if sys.argv[0].endswith(("/workers/setup_worker.py", "/workers/default_worker.py")):
        run_in_a_fork(folder, "ray-workers")
    elif asked:
        run_in_a_fork(folder, "programs")
