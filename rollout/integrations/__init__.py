"""Adapters for other trainers. Each is imported by name, and none needs its trainer installed until it is used."""
