"""The models that run natively."""
