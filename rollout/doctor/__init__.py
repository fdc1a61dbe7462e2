"""`rollout doctor`, which checks a cluster without a model."""
