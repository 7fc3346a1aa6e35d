"""The trainer behind `moe-jax train`."""
