"""What loading and updates share: the names, shapes and storage of weights."""
