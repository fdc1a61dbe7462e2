"""A byte-level tokenizer for the tiny models. Their heads have more rows than it has tokens."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<end>", "<eos>"]
MERGES = [tuple(pair.split()) for pair in ("y e", "ye s", "n o", "Ġ no", "m a", "ma y", "b e", '{ "', '" :', "1 2")]


def byte_tokenizer():
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
