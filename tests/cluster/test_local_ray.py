import subprocess
import sys

from ..processes import ROOT

FROM_A_THREAD = """
import os, threading, time
import psutil, ray, rollout

home = os.environ["HOME"]
starter = threading.Thread(target=rollout.start_local_ray, kwargs={"num_cpus": 1, "object_store_memory": 1 << 27})
starter.start()
starter.join()
time.sleep(1)
assert os.environ["HOME"] == home == ray.get(ray.remote(lambda: os.environ["HOME"]).remote(), timeout=60)

processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
(head,) = [process for process in processes if process.name() == "gcs_server"]
assert os.path.exists(head.environ()["HOME"] + "/ray_bootstrap_config.yaml")
addresses = {end.ip for process in processes for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, addresses
"""


def test_a_local_ray_keeps_to_loopback_and_outlives_the_thread_that_started_it():
    command = [sys.executable, "-c", FROM_A_THREAD]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
