import pytest
import torch

from rollout.kernels import top_ids as module
from rollout.kernels.top_ids import top_ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("vocab", "k"), [(1, 1), (45, 45), (45, 20), (323, 1), (323, 5), (8192, 20), (9001, 1024)])
def test_it_gives_the_start_of_a_stable_sort(device, monkeypatch, dtype, vocab, k):
    logits = 3 * torch.randn(6, vocab, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2] = logits[1].round(), -logits[2].abs().round()
    logits[2, ::2] += 0.0  # zeros of both signs
    logits[3], logits[4] = logits[3].sort().values, logits[4] - 100
    logits[5, : vocab - 3] = -torch.inf
    logits = logits.to(device, dtype)
    expected = logits.cpu().float().sort(dim=1, descending=True, stable=True).indices[:, :k].int()
    assert torch.equal(top_ids(logits, k).cpu(), expected)
    monkeypatch.setattr(module, "_KEYS_AT_ONCE", 1)
    assert torch.equal(top_ids(logits, k).cpu(), expected)
