"""The heavy operations, each with a plain reference and its own backward pass."""
