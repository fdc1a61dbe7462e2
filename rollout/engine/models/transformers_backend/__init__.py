"""Runs a model that has no native family through transformers' own modules."""
