import pytest

from rollout.weight_sync.buckets import BUCKET_BYTES


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a tiny model takes many buckets, and its larger tensors are split."""
    for kind in BUCKET_BYTES:
        monkeypatch.setitem(BUCKET_BYTES, kind, 50_000)
