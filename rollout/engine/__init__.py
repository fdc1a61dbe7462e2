"""Generation on one device, and the front end that every way in shares. Nothing here knows Ray."""
