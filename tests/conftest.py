import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def triton_device(monkeypatch):
    """A device on which ops run their Triton kernels: the GPU, or the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setattr("rollout.kernels.backend.use_triton", lambda tensor: True)
    return torch.device("cuda" if HAS_GPU else "cpu")
