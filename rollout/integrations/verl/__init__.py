"""The plugin behind verl's `rollout.name=rollout`. verl imports it by itself. See docs/verl.md.

For each of verl's replicas, a `Replica` in verl's driver starts a `ReplicaServer`, which is the Ray actor that owns a
pool and answers the agent loop. A `ServerAdapter` on each of verl's GPU workers sends the weights to that pool.
"""

__all__: list[str] = []
