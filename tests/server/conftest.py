import pytest

import rollout
from rollout.server import serve

from ..models import repeatable
from .client import Client
from .policy import chat_tokenizer


@pytest.fixture(scope="module")
def engine(checkpoint):
    """A random model, whose head has more rows than its tokenizer has tokens."""
    options = {"tokenizer": chat_tokenizer(), "kv_cache_bytes": 1 << 26} | repeatable("cpu")
    with rollout.Engine(checkpoint()[1], device="cpu", **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(engine):
    with serve(engine, model_name="policy") as server, Client(server.url) as client:
        yield client
