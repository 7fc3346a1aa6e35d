"""Orbax checkpoints that name layers one by one, whatever the decoder stacks."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from moe_jax.errors import InputError
from moe_jax.models.config import ModelConfig
from moe_jax.models.names import named_leaves


class Checkpoints:
    """A step's folder appears, by a rename, only once it is whole."""

    def __init__(self, folder: Path, config: ModelConfig, *, keep: int | None = None) -> None:
        """Without `keep`, the folder is only read."""
        self.folder, self.config = folder.resolve(), config
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
            enable_async_checkpointing=False,
        )
        self.manager = ocp.CheckpointManager(self.folder, options=options)

    @property
    def latest_step(self) -> int | None:
        return self.manager.latest_step()

    def save(self, step: int, **trees: Any) -> None:
        items = {name: ocp.args.StandardSave(self._unstack(tree)) for name, tree in trees.items()}
        self.manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, name: str, like: Any) -> Any:
        """One tree of the latest checkpoint. `like` may be abstract."""
        leaves = list(named_leaves(like, self.config))
        wanted = {
            array: np.broadcast_to(np.zeros((), leaf.leaf.dtype), leaf.shape)
            for leaf in leaves
            for array in leaf.names
        }
        args = ocp.args.Composite(**{name: ocp.args.StandardRestore(wanted)})
        try:
            stored = self.manager.restore(self.latest_step, args=args)[name]
        except Exception as error:  # Orbax reports damage in many ways.
            step = self.folder / str(self.latest_step)
            raise InputError(f"checkpoint {step} cannot be read: {error}") from error
        arrays = []
        for leaf in leaves:
            layers = np.stack([stored.pop(array) for array in leaf.names])
            arrays.append(jax.numpy.array(layers.reshape(leaf.leaf.shape)))
        return jax.tree.unflatten(jax.tree.structure(like), arrays)

    def _unstack(self, tree: Any) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for leaf in named_leaves(tree, self.config):
            layers = np.asarray(leaf.leaf).reshape(-1, *leaf.shape)
            arrays |= {name: layers[i, ...] for i, name in enumerate(leaf.names)}
        return arrays
