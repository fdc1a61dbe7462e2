"""The routes that generate, tokenise and describe the model."""
