"""Moving weights: what a source holds, what a model needs, and the buckets and channels between them."""
