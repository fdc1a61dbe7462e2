"""Starts the tests' Python processes by forking a server that has already imported torch and transformers.

Those imports take five seconds, and the tests start hundreds of processes. Each process still starts as usual, but
`site/sitecustomize.py` then hands its command, environment and open files to `server.py` and only waits for the exit
status. That applies to Ray's workers and to what `tests.processes.program` starts. Ray's daemons start as usual.

Forks share the server's hash seed and its imports. Use `run_fresh_python` where those are the point of a test, and
`pytest --no-fork` to rule forking out as the cause of a failure.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import ray
from packaging.version import Version

from rollout.common.environment import temporary_environment

SITE = Path(__file__).with_name("site")
LIBRARIES = ["torch", "transformers.models.auto.modeling_auto", "transformers.models.qwen2.modeling_qwen2"]
# Ray 2.55 reads a worker's job id on import, so the fork of a server that has imported it would have none, and abort.
WITH_RAY = ["rollout.actor"] if Version(ray.__version__) >= Version("2.61") else []
SERVERS = {
    "programs": (LIBRARIES, {}),
    # Ray reads this variable on import, and gives its workers one thread by default.
    "ray-workers": ([*LIBRARIES, *WITH_RAY], {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "OMP_NUM_THREADS": "1"}),
}
"""What each server imports, and under which variables."""


@contextlib.contextmanager
def fork_servers(python=sys.executable, servers=SERVERS):
    """A server imports nothing until its first request, and exits when its stdin closes."""
    with tempfile.TemporaryDirectory(prefix="forks-") as folder, contextlib.ExitStack() as stack:
        for name, (modules, variables) in servers.items():
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                command = [python, "-uP", Path(__file__).with_name("server.py"), str(listener.fileno())]
                # Idle OpenMP threads would spin, and take the few cores from the other processes.
                environment = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"} | variables
                environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a fork cannot use CUDA once an import has
                options = {"env": environment, "stdin": subprocess.PIPE, "pass_fds": [listener.fileno()]}
                stack.enter_context(subprocess.Popen([*command, *modules], **options))
        with temporary_environment({"TESTS_FORK_SERVERS": folder}):
            yield


def forked_pid(pid):
    """The process that runs the command of process `pid`: its fork if it has one, else itself."""
    try:
        return int(Path(os.environ["TESTS_FORK_SERVERS"], str(pid)).readlink().name)
    except (KeyError, FileNotFoundError):
        return pid
