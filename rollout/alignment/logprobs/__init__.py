"""`token_logprobs`, which never holds all of a batch's logits at once."""
