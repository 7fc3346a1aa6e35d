"""A run's config: its `sections`, and how to `load` them from YAML and KEY=VALUE overrides."""

from moe_jax.train.config.sections import MeshConfig, RunConfig, TrainConfig

__all__ = ["MeshConfig", "RunConfig", "TrainConfig"]
