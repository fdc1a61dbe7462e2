"""From a model's files to its config, its tokenizer and its first weights."""
