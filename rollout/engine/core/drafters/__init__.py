"""Drafters guess a sequence's next tokens, on the device. A wrong guess costs time, and changes no result."""
