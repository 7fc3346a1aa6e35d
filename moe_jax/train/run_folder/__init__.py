"""What a run keeps on disk: run.json, `checkpoints` and its `corpus`; and how to `resume` it."""

from moe_jax.train.run_folder.folder import RunFolder, writing_to

__all__ = ["RunFolder", "writing_to"]
