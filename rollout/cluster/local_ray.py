"""Starting a Ray that keeps to loopback and contacts nothing outside."""

import atexit
import logging
import os
import shutil
import site
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray

from ..common.environment import temporary_environment
from .ray_internals import ensure_auth_token, loopback_only

STARTING = threading.RLock()
"""Held while this process starts or joins a Ray."""


def start_local_ray(**options: Any) -> Any:
    """Like `ray.init`, but the new cluster listens on loopback only and contacts nothing outside.

    By default Ray listens on every interface, and its head probes cloud metadata addresses even with usage
    statistics off. The caller's environment is left as it was.
    """
    runtime_env = dict(options.pop("runtime_env", None) or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
    options = {"include_dashboard": False, "logging_level": logging.WARNING, **options}
    with kept_local():
        return _on_a_lasting_thread(partial(ray.init, "local", runtime_env=runtime_env, **options))


@contextmanager
def kept_local() -> Iterator[None]:
    """Ray's processes that start in here, and this process if it connects, keep to loopback."""
    # The head skips its probes if its home has a cluster config, so it gets a home of its own that has one.
    home, head_home = Path.home(), Path(tempfile.mkdtemp(prefix="rollout-ray-"))
    atexit.register(shutil.rmtree, head_home, ignore_errors=True)
    (head_home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(head_home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    ensure_auth_token()  # in the real home, where other processes that join will look for it
    if (token := home / ".ray" / "auth_token").exists():
        environment["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    with STARTING, temporary_environment(environment), loopback_only():
        yield


def _on_a_lasting_thread(start: Callable[[], Any]) -> Any:
    """Linux kills Ray's processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future = Future()

    def run() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=run, name="rollout-ray", daemon=True).start()
    return started.result()
