"""The routes by which a trainer that speaks vLLM's protocol drives the engine. See docs/server-control.md."""
