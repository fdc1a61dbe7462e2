"""Buckets so small that a tiny model takes many, and its larger tensors are split.

The functions are for other processes, since they last. A test takes the fixture `small_buckets`.
"""

from rollout.weight_sync import buckets

SMALL_BUCKET = 50_000
SMALL_CHECKSUM_ROW = 256


def use_small_buckets():
    buckets.BUCKET_BYTES.update(cpu=SMALL_BUCKET, cuda=SMALL_BUCKET)


def use_small_checksum_rows():
    """What does not fill a row is copied to the host, and a row of the usual size is larger than a small bucket."""
    buckets._CHECKSUM_ROW_BYTES = SMALL_CHECKSUM_ROW
