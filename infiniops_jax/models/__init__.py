"""The built-in model families, and what they have in common."""
