"""Imports modules once, then forks for each request. Usage: server.py LISTENING_FD MODULE..."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from functools import partial
from pathlib import Path

READ_AT_START = ("PYTHONPATH", "PYTHONPYCACHEPREFIX", "PYTHONHASHSEED", "MALLOC_MMAP_THRESHOLD_", "TRITON_INTERPRET")
READ_AT_START += ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""These would have no effect on a fork, so a request with other values than the server's is declined."""


def accept(listener, modules):
    """Returns a connection, in a new process for each one."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they leave no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        for module in modules:
            importlib.import_module(module)
        gc.freeze()  # a collection in a fork would copy every page
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def can_run(request):
    first = request["arguments"][0]
    has_no_flags = first in ("-c", "-m") or not first.startswith("-")
    return has_no_flags and all(request["variables"].get(name) == os.environ.get(name) for name in READ_AT_START)


def supervise(connection, pid, link):
    """Reports the fork's exit status, and kills the fork if the process that asked for it dies first."""

    def kill_on_disconnect():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    os.setpgrp()  # a signal to the tests' group must leave this process to kill the fork
    threading.Thread(target=kill_on_disconnect).start()
    with contextlib.suppress(OSError):
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        link.unlink(missing_ok=True)
        connection.sendall(marshal.dumps(status))
    os._exit(0)


def take_over(request, fds):
    """Gives this process the state that a new interpreter would have had."""
    import huggingface_hub.constants
    import numpy
    import torch

    os.setpgrp()  # Ray kills a worker's whole group
    spares = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(request["fds"]) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for spare, fd in zip(spares, request["fds"], strict=True):
        os.dup2(spare, fd)
        os.close(spare)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["variables"])
    importlib.reload(huggingface_hub.constants)  # it holds the HF_* variables
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()
    numpy.random.seed()


def run(first, *rest):
    """Does what `python` does with these arguments."""
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])
    else:
        sys.argv, main.__file__ = [first, *rest], os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(main.__file__))
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def main():
    connection = accept(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    _, fds, _, _ = socket.recv_fds(connection, 1, 250)
    with connection.makefile("rb") as stream:
        request = marshal.load(stream)
    if not can_run(request):
        connection.sendall(marshal.dumps(None))
        os._exit(0)
    address = Path(connection.getsockname())
    link = address.with_name(str(request["pid"]))  # `forked_pid` reads it
    if pid := os.fork():
        for fd in fds:
            os.close(fd)
        supervise(connection, pid, link)
    connection.close()
    link.symlink_to(str(os.getpid()))
    take_over(request, fds)
    # A program exits as it always does. That takes a second with torch loaded, which most Ray workers would not have.
    atexit.register(partial(os._exit, 0) if address.name == "ray-workers" else gc.unfreeze)
    run(*request["arguments"])


if __name__ == "__main__":
    main()
