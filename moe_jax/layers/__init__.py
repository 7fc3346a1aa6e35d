"""Flax NNX modules. Each takes its own small config and returns its stats as a value."""
