"""Padded batches, and logprobs and gradients by transformers' own forward pass."""

import torch

from rollout import token_logprobs

from ..models import VOCAB, random_prompts

LENGTHS = (70, 9, 1, 33)


def padded(sequences, side="right", device="cpu", pad=0):
    """Ids and mask. With `side="both"`, there is padding at both ends and in the middle."""
    width = max(map(len, sequences)) + 5 * (side == "both")
    ids, mask = torch.full((len(sequences), width), pad), torch.zeros(len(sequences), width, dtype=torch.int64)
    for row, sequence in enumerate(sequences):
        columns = torch.arange(len(sequence))
        if side == "left":
            columns += width - len(sequence)
        elif side == "both":
            columns += 2 + 2 * (columns > len(sequence) // 2)
        ids[row, columns], mask[row, columns] = torch.tensor(sequence, dtype=torch.int64), 1
    return ids.to(device), mask.to(device)


def sequences(*lengths, seed=0, vocab=VOCAB):
    return random_prompts(*lengths or LENGTHS, seed=seed, vocab=vocab)


def scored(logprobs, mask):
    """The entries of a result that are about a token, end to end."""
    return logprobs[(mask.bool() & (mask.cumsum(dim=1) > 1))[:, 1:]]


def plain_logprobs(model, sequences, temperature=1.0):
    """One sequence at a time, with its full logits, end to end."""
    found = []
    for sequence in filter(None, sequences):
        ids = torch.tensor([sequence], device=model.device)
        logits = model(input_ids=ids).logits[0, :-1].float()
        found.append((logits / temperature).log_softmax(dim=1).gather(1, ids[0, 1:, None])[:, 0])
    return torch.cat(found)


def loss_of(logprobs):
    """Each token counts differently, so that a gradient that lands on the wrong one shows."""
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum()


def gradients_of(model, logprobs):
    model.zero_grad()
    loss_of(logprobs).backward()
    return {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(grad.abs().max().item() for grad in expected.values())
    for name, grad in expected.items():
        size = max(grad.abs().max().item(), 0.01 * largest)  # some, like that of a key's bias, are only rounding
        assert (actual[name] - grad).abs().max().item() <= 1e-4 * size, name


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def assert_like_stock(model, stock, batch, side="left"):
    ids, mask = padded(batch, side, stock.device)
    actual, expected = scored(token_logprobs(model, ids, mask), mask), plain_logprobs(stock, batch)
    assert_close(actual, expected)
    assert_same_gradients(gradients_of(model, actual), gradients_of(stock, expected))


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
