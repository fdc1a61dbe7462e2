"""Process groups, stores and sockets between processes."""
