"""The part that runs in the caller: it checks and tokenises requests, routes them, and holds their futures."""
