"""Real Ray clusters on loopback."""

import gc
import logging
import time

import ray
from ray._private.state import actors as actor_table
from ray.cluster_utils import Cluster

from rollout.cluster.local_ray import kept_local, start_local_ray
from rollout.common.environment import temporary_environment

from .processes import PATH, free_port
from .waiting import wait_for


class OneNode:
    """A Ray that goes on from one test module to the next, since a start and a stop take seconds."""

    running = False

    def start(self):
        if not self.running:
            start_local_ray(num_cpus=2, object_store_memory=1 << 28, runtime_env={"env_vars": {"PYTHONPATH": PATH}})
            self.running = True

    def stop(self):
        if self.running:
            ray.shutdown()
            self.running = False

    def stop_unless_empty(self):
        """No module may meet the actors of an earlier one."""
        gc.collect()  # an actor ends with its last handle
        end = time.monotonic() + 2
        while live_actors():
            if time.monotonic() > end:
                return self.stop()
            time.sleep(0.05)


class TwoNodes:
    """Node `a` has the fake GPUs GPU-a0 and GPU-a1, and node `b` has GPU-b0 and GPU-b1."""

    def __enter__(self):
        port = free_port()
        # With gRPC's fork handlers, the process that Ray forks for a ray:// client now and then dies at once.
        with kept_local(), temporary_environment({"GRPC_ENABLE_FORK_SUPPORT": "0"}):
            self._cluster = Cluster()
            self.a = self.add_node("a", include_dashboard=False, ray_client_server_port=port)
            self.b = self.add_node("b")
            ray.init(self._cluster.address, logging_level=logging.WARNING, _node_ip_address="127.0.0.1")
        self.address, self.client_address = self._cluster.address, f"ray://127.0.0.1:{port}"
        assert ray.get_runtime_context().get_node_id() == self.a
        return self

    def __exit__(self, *_):
        ray.shutdown()
        self._cluster.shutdown()

    def add_node(self, name, gpus=2, variables=(), **options):
        """Returns its id. Its processes find its name in NODE_NAME."""
        fakes = ",".join(f"GPU-{name}{index}" for index in range(gpus))
        variables = {"PYTHONPATH": PATH, "NODE_NAME": name, "ROLLOUT_FAKE_GPUS": fakes, **dict(variables)}
        with kept_local():
            return self._cluster.add_node(num_cpus=1, num_gpus=gpus, env_vars=variables, **options).node_id

    def remove_node(self, node_id):
        (node,) = [node for node in self._cluster.worker_nodes if node.node_id == node_id]
        self._cluster.remove_node(node, allow_graceful=False)


def live_actors():
    return {name for name, entry in actor_table().items() if entry["State"] != "DEAD"}


def wait_until_nothing_is_held():
    wait_for(lambda: not live_actors() and ray.available_resources().get("GPU") == ray.cluster_resources().get("GPU"))
