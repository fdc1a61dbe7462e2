"""Other processes, as the tests start and watch them."""

import contextlib
import os
import random
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil

from .forking import SITE, forked_pid
from .waiting import wait_for

ROOT = Path(__file__).parents[1]
PATH = os.pathsep.join(filter(None, [str(ROOT), str(SITE), os.environ.get("PYTHONPATH")]))
"""Lets other processes import the package and these tests."""
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


class Program(subprocess.Popen):
    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(forked_pid(self.pid), number)


@contextlib.contextmanager
def program(*command, cwd=ROOT, fds=(), **variables):
    """A process whose output can be read. It does not outlive the block, nor do its children."""
    defaults = {"PYTHONPATH": PATH, "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo", "TESTS_FORK_THIS": "1"}
    environment = os.environ | defaults | variables
    with Program(
        list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, pass_fds=fds
    ) as process:
        try:
            yield process
        finally:
            for member in family(process.pid) if process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def run_program(*command, **options):
    with program(*command, **options) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    return output


python = partial(program, sys.executable)
run_python = partial(run_program, sys.executable)
run_fresh_python = partial(run_python, TESTS_FORK_THIS="")
"""In a new interpreter, which has imported nothing."""


def family(pid=None):
    """A process and its descendants, with the forks that run their commands."""
    parent = psutil.Process(pid)
    members = [parent, *parent.children(recursive=True)]
    for member in list(members):
        if (fork := forked_pid(member.pid)) != member.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                members += family(fork)
    return list(dict.fromkeys(members))


def addresses(processes):
    """Those that the processes listen on or are connected to.

    Of the test process only the listeners count, since another test may have left it connected to the model hub.
    """
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            testing = process.pid == os.getpid() and "pytest" in sys.modules
            sockets = [own for own in process.net_connections() if not testing or own.status == psutil.CONN_LISTEN]
            found |= {end.ip for own in sockets for end in (own.laddr, own.raddr) if end}
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(*pids):
    wait_for(lambda: all(map(is_gone, pids)))


def free_port():
    """Above Ray's ports and below those that the kernel hands out, so that no other socket takes it meanwhile."""
    for port in random.SystemRandom().sample(range(25000, 32768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("found no free port")
