"""Generation on one device, and the client that every way in shares. Nothing here knows Ray."""
