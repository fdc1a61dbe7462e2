"""Memory and streams of one GPU or CPU."""
