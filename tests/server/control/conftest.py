import contextlib

import pytest

import rollout
from rollout.server import serve

from ...byte_tokenizer import byte_tokenizer
from .trainers import GlooTrainer


@pytest.fixture
def engine(folder):
    with rollout.Engine(folder, device="cpu", tokenizer=byte_tokenizer(), kv_cache_bytes=1 << 22) as engine:
        yield engine


@pytest.fixture
def stack(engine):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serving(engine, stack):
    """Gives the URL of a server with the control routes."""
    return lambda engine=engine, **options: stack.enter_context(serve(engine, control=True, **options)).url


@pytest.fixture
def url(serving):
    return serving()


@pytest.fixture
def connect(stack):
    """Gives a trainer that has connected."""

    def make(url, layout="concatenated", **init_info):
        (trainer := stack.enter_context(contextlib.closing(GlooTrainer(layout)))).connect(url, **init_info)
        return trainer

    return make
